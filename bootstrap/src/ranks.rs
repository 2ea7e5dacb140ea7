//! Lists of ranks in messages, and which of them to blame.

use std::{cmp::Reverse, collections::BTreeMap, fmt};

/// Each distinct value with the ranks that hold it, from ranks in ascending order. The majority
/// comes first, and in a tie the side with the lowest rank.
pub fn by_majority<V: Ord>(values: impl IntoIterator<Item = (usize, V)>) -> Vec<(V, Vec<usize>)> {
    let mut sides = BTreeMap::<V, Vec<usize>>::new();
    for (rank, value) in values {
        sides.entry(value).or_default().push(rank);
    }
    let mut sides = Vec::from_iter(sides);
    sides.sort_by_key(|(_, ranks)| (Reverse(ranks.len()), ranks[0]));
    sides
}

/// Shows ranks in their order as `2,3`, or as `0,8..56` if there are many.
pub(crate) fn abbreviate(ranks: &[usize]) -> String {
    match ranks {
        [first, second, _, _, .., last] => format!("{first},{second}..{last}"),
        few => Vec::from_iter(few.iter().map(usize::to_string)).join(","),
    }
}

/// Shows ascending ranks as `rank 3`, `rank 1 and rank 3` or `ranks 0-5, 7`.
///
/// A few ranks are each written as `rank N`, so that a search of the logs finds them.
pub(crate) struct Ranks<'a>(pub &'a [usize]);

impl fmt::Display for Ranks<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MOST_RUNS: usize = 32;
        match self.0 {
            [] => f.write_str("no rank"),
            [a] => write!(f, "rank {a}"),
            [a, b] => write!(f, "rank {a} and rank {b}"),
            [a, b, c] => write!(f, "rank {a}, rank {b} and rank {c}"),
            ranks => {
                let runs = ranks.chunk_by(|a, b| a.checked_add(1) == Some(*b));
                for (index, run) in runs.enumerate() {
                    if index == MOST_RUNS {
                        return write!(f, " and more ({} in all)", ranks.len());
                    }
                    let separator = if index == 0 { "ranks " } else { ", " };
                    write!(f, "{separator}{}", run[0])?;
                    if let [_, .., last] = run {
                        write!(f, "-{last}")?;
                    }
                }
                Ok(())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_lists_are_folded_and_cut() {
        assert_eq!(Ranks(&[1, 3]).to_string(), "rank 1 and rank 3");
        assert_eq!(Ranks(&[0, 1, 2, 3, 7]).to_string(), "ranks 0-3, 7");
        let even: Vec<_> = (0..10_000).step_by(2).collect();
        assert!(
            Ranks(&even)
                .to_string()
                .ends_with("60, 62 and more (5000 in all)")
        );
    }
}
