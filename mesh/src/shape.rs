//! The arithmetic of a mesh's shape.

use crate::{Error, Result};

/// Names with their sizes, of which one may be left open.
pub(crate) type Request<'a> = [(&'a str, Option<usize>)];

/// Named sizes whose product is the number of ranks. The last varies fastest.
#[derive(Clone, Debug)]
pub(crate) struct Shape(pub Vec<(String, usize)>);

pub(crate) fn describe(request: &Request<'_>) -> String {
    let one = |&(name, size): &(&str, Option<usize>)| match size {
        Some(size) => format!("{name} = {size}"),
        None => format!("{name} = ?"),
    };
    Vec::from_iter(request.iter().map(one)).join(", ")
}

impl Shape {
    pub fn fit(request: &Request<'_>, ranks: usize) -> Result<Self> {
        let sizes = request.iter().filter_map(|&(_, size)| size);
        let (open, product) = (
            request.len() - sizes.clone().count(),
            sizes.fold(1, usize::saturating_mul),
        );
        let is_repeated = |at: &usize| request[..*at].iter().any(|it| it.0 == request[*at].0);
        let problem = if let Some(at) = (0..request.len()).find(is_repeated) {
            format!(
                "`{}` stands twice; give each dimension its own name",
                request[at].0
            )
        } else if open > 1 {
            format!("{open} sizes are left open; give all but one")
        } else if open == 1 && !ranks.is_multiple_of(product) {
            format!("the given sizes need a multiple of {product} ranks")
        } else if open == 0 && product != ranks {
            format!("it has {product} places; change a size, or leave one open with `None`")
        } else {
            let fill = |&(name, size): &(&str, Option<usize>)| {
                (name.to_owned(), size.unwrap_or(ranks / product))
            };
            return Ok(Self(request.iter().map(fill).collect()));
        };
        let shape = describe(request);
        Err(Error::Shape {
            shape,
            ranks,
            problem,
        })
    }

    pub fn position(&self, name: &str) -> Result<usize> {
        self.0.iter().position(|it| it.0 == name).ok_or_else(|| {
            let names = Vec::from_iter(self.0.iter().map(|it| it.0.as_str()));
            let problem = format!("there is no dimension `{name}`; use one of {names:?}");
            Error::usage("Mesh", problem)
        })
    }

    /// The place of `rank` among the ranks that differ from it only in these `dimensions`, of which
    /// the last varies fastest; and the lowest of those ranks.
    pub fn locate(&self, rank: usize, dimensions: &[usize]) -> (usize, usize) {
        dimensions.iter().fold((0, rank), |(place, lowest), &at| {
            let stride: usize = self.0[at + 1..].iter().map(|it| it.1).product();
            let coordinate = rank / stride % self.0[at].1;
            (
                place * self.0[at].1 + coordinate,
                lowest - coordinate * stride,
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_dimension_varies_fastest() {
        let shape = Shape::fit(&[("a", Some(2)), ("b", None), ("c", Some(4))], 24).unwrap();
        assert_eq!(shape.0[1].1, 3);
        let rank = 12 + 2 * 4 + 3;
        assert_eq!(
            [0, 1, 2].map(|it| shape.locate(rank, &[it])),
            [(1, 11), (2, 15), (3, 20)]
        );
        assert_eq!(shape.locate(rank, &[0, 2]), (7, 8));
        assert_eq!(shape.locate(12, &[2, 0]), (1, 0));
    }

    #[test]
    fn a_shape_that_does_not_fit_shows_itself_and_the_ranks() {
        let error = |request: &Request<'_>| Shape::fit(request, 6).unwrap_err().to_string();
        assert_eq!(
            error(&[("data", None), ("tensor", Some(4))]),
            "the mesh [data = ?, tensor = 4] cannot be made of 6 ranks: the given sizes need a \
             multiple of 4 ranks"
        );
        assert!(error(&[("a", Some(2)), ("b", Some(2))]).contains("4 places"));
        assert!(error(&[("a", Some(usize::MAX)), ("b", Some(2))]).contains("places"));
        assert!(error(&[("a", Some(0)), ("b", None)]).contains("multiple of 0"));
        assert!(error(&[("a", None), ("b", None)]).contains("all but one"));
        assert!(error(&[("a", Some(6)), ("a", None)]).contains("`a` stands twice"));
        assert!(error(&[]).contains("1 places"));
    }
}
