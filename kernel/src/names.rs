//! Finding a kernel's symbol by its name in the source.

use cpp_demangle::{DemangleOptions, Symbol};

/// A kernel of a module.
#[derive(Debug, PartialEq)]
pub(crate) struct Entry {
    pub symbol: String,
    /// With its namespaces and template arguments.
    name: String,
    /// With its parameters too.
    signature: String,
}

impl Entry {
    pub fn new(symbol: String) -> Self {
        // nvcc puts a prefix before the symbol of a `static` kernel.
        let starts = symbol.match_indices("_Z").map(|(at, _)| at);
        let mangled = starts
            .filter(|&at| at == 0 || symbol.starts_with("__nv_"))
            .find_map(|at| Symbol::new(&symbol[at..]).ok());
        let demangle = |options: DemangleOptions| {
            let text = mangled.as_ref()?;
            text.demangle_with_options(&options.no_return_type()).ok()
        };
        let [name, signature] = [DemangleOptions::new().no_params(), DemangleOptions::new()]
            .map(|options| demangle(options).unwrap_or_else(|| symbol.clone()));
        Self {
            symbol,
            name,
            signature,
        }
    }

    /// The shortest text that tells it from `all` others.
    pub fn title<'a>(&self, all: impl IntoIterator<Item = &'a Self>) -> &str {
        match all.into_iter().filter(|it| it.name == self.name).count() {
            0 | 1 => &self.name,
            _ => &self.signature,
        }
    }

    /// How well `wanted`, which is normal, names it. Less is better.
    fn distance(&self, wanted: &str) -> Option<usize> {
        let (name, signature) = (normal(&self.name), normal(&self.signature));
        let template = name.split('<').next().unwrap_or_default();
        let forms = [&self.symbol, &signature, &name, template];
        let is_in_namespace = |form: &&str| {
            form.strip_suffix(wanted)
                .is_some_and(|it| it.ends_with("::"))
        };
        match forms.contains(&wanted) {
            true => Some(0),
            false => forms.iter().any(is_in_namespace).then_some(1),
        }
    }
}

/// Drops what a person would not write as the compiler does: spaces, and the types of numbers.
fn normal(name: &str) -> String {
    let name = name.replace(char::is_whitespace, "");
    let normal_piece = |piece: &str| {
        let (argument, end) = piece.split_at(piece.trim_end_matches(['<', ',', '>']).len());
        let uncast = argument.strip_prefix('(').and_then(|it| it.split_once(')'));
        let number = uncast.map_or(argument, |(_, rest)| rest);
        let number = number.trim_end_matches(['u', 'l', 'U', 'L']);
        let is_number = number.parse::<i128>().is_ok();
        [if is_number { number } else { argument }, end].concat()
    };
    let pieces = name.split_inclusive(['<', ',', '>']);
    pieces.map(normal_piece).collect()
}

/// The one kernel that `wanted` names, or else what is wrong.
pub(crate) fn find<'a>(entries: &'a [Entry], wanted: &str) -> Result<&'a Entry, String> {
    let key = normal(wanted);
    let at = |distance| Vec::from_iter(entries.iter().filter(|it| it.distance(&key) == distance));
    let best = [0, 1].map(|distance| at(Some(distance)));
    match best
        .iter()
        .find(|found| !found.is_empty())
        .map(|it| &it[..])
    {
        Some([only]) => Ok(only),
        Some(several) => Err(format!(
            "{wanted:?} could be any of these kernels; name one of them:{}",
            list(several.iter().copied())
        )),
        None if entries.is_empty() => Err(format!("it has no kernel {wanted:?}, nor any other")),
        None => Err(format!(
            "it has no kernel {wanted:?}. A template must be instantiated in the source. It has:{}",
            list(entries.iter())
        )),
    }
}

/// A line for each.
fn list<'a>(entries: impl Iterator<Item = &'a Entry> + Clone) -> String {
    let line = |entry: &Entry| format!("\n  {}", entry.title(entries.clone()));
    let mut lines = Vec::from_iter(entries.clone().map(line));
    lines.sort();
    lines.concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SYMBOLS: [&str; 10] = [
        "ring",
        "_Z5shiftPi",
        "_ZN3moe5shiftEPi",
        "_ZN3moe8dispatchILb1ELi7168EEEvPv",
        "_ZN3moe8dispatchILb0ELi7168EEEvPv",
        "_Z4tileIfLj4ELm8EEvPT_",
        "_Z4fillPf",
        "_Z4fillPi",
        "_ZN12_GLOBAL__N_16hiddenEv",
        "__nv_static_25__5d1f_Z_4_a_cu_main__Z5localPi",
    ];

    fn symbol_of(name: &str) -> Result<String, String> {
        let entries = SYMBOLS.map(|symbol| Entry::new(symbol.into()));
        find(&entries, name).map(|entry| entry.symbol.clone())
    }

    #[test]
    fn a_kernel_is_found_as_a_person_would_name_it() {
        for (name, at) in [
            ("ring", 0),
            ("shift", 1),
            ("_Z5shiftPi", 1),
            ("moe::shift", 2),
            ("dispatch<true, 7168>", 3),
            ("moe::dispatch< false,7168 >", 4),
            ("tile", 5),
            ("tile<float, 4, 8>", 5),
            ("tile<float, 4u, 8UL>", 5),
            ("fill(float *)", 6),
            ("hidden", 8),
            ("local", 9),
        ] {
            assert_eq!(symbol_of(name).as_deref(), Ok(SYMBOLS[at]), "{name}");
        }
    }

    #[test]
    fn an_ambiguous_name_gives_its_candidates() {
        let templates = ":\n  moe::dispatch<false, 7168>\n  moe::dispatch<true, 7168>";
        for (name, end) in [
            ("dispatch", templates),
            ("fill", ":\n  fill(float*)\n  fill(int*)"),
        ] {
            let problem = symbol_of(name).unwrap_err();
            assert!(problem.ends_with(end), "{problem}");
        }
    }

    #[test]
    fn a_missing_name_gives_all_kernels() {
        for name in ["", "ing", "dispatch<true, 4096>", "oe::shift", "ring\0"] {
            let problem = symbol_of(name).unwrap_err();
            assert_eq!(problem.lines().count(), 1 + SYMBOLS.len(), "{problem}");
        }
    }
}
