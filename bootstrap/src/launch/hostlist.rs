//! Slurm's compressed lists of hosts and of task counts. Neither is ever expanded.

/// The first host of a list such as `nodeA,nodeB[001,003-009]`. The whole list must be valid.
pub(super) fn first_host(list: &str) -> Result<String, &'static str> {
    let mut first = String::new();
    let mut in_first = true;
    let mut name_is_empty = true;
    let mut rest = list;
    while let Some(next) = rest.chars().next() {
        rest = &rest[next.len_utf8()..];
        match next {
            ',' if name_is_empty => return Err("a name is empty"),
            ',' => in_first = false,
            '[' => {
                let (ranges, after) = rest.split_once(']').ok_or("a bracket is not closed")?;
                let start = first_of_ranges(ranges)?;
                first.push_str(if in_first { start } else { "" });
                rest = after;
            }
            'a'..='z' | 'A'..='Z' | '0'..='9' | '-' | '_' | '.' | ':' => {
                first.extend(in_first.then_some(next));
            }
            _ => return Err("it holds a character that no host name has"),
        }
        name_is_empty = next == ',';
    }
    match first.len() {
        _ if name_is_empty => Err("a name is empty"),
        ..=253 => Ok(first),
        _ => Err("a name is too long"),
    }
}

/// How many hosts a valid list has.
pub(super) fn count_hosts(list: &str) -> usize {
    let width = |range: &str| match range.split_once('-') {
        Some((low, high)) => number(high).unwrap_or(0).abs_diff(number(low).unwrap_or(0)),
        None => 0,
    };
    let (mut earlier, mut current) = (0usize, 1usize);
    // The pieces lie outside and inside brackets in turn.
    for (index, piece) in list.split(['[', ']']).enumerate() {
        if index % 2 == 1 {
            let widths = piece.split(',').map(|range| width(range).saturating_add(1));
            current = current.saturating_mul(widths.fold(0, usize::saturating_add));
        } else if let commas @ 1.. = piece.matches(',').count() {
            (earlier, current) = (
                earlier.saturating_add(current).saturating_add(commas - 1),
                1,
            );
        }
    }
    earlier.saturating_add(current)
}

/// The first number of `001,003-009`, with its zeros.
fn first_of_ranges(ranges: &str) -> Result<&str, &'static str> {
    for range in ranges.split(',') {
        let (low, high) = range.split_once('-').unwrap_or((range, range));
        if number(low)? > number(high)? {
            return Err("a range runs backwards");
        }
    }
    Ok(ranges.split([',', '-']).next().unwrap_or(ranges))
}

/// The number of tasks on a node, from a list such as `2(x3),1`. The whole list must be valid.
pub(super) fn tasks_on_node(list: &str, node: usize) -> Result<usize, &'static str> {
    let mut found = None;
    let mut nodes_before = 0usize;
    for entry in list.split(',') {
        let (tasks, nodes) = match entry.split_once("(x") {
            Some((tasks, nodes)) => (
                tasks,
                nodes.strip_suffix(')').ok_or("a bracket is not closed")?,
            ),
            None => (entry, "1"),
        };
        let tasks = number(tasks)?;
        nodes_before = nodes_before.saturating_add(number(nodes)?);
        if node < nodes_before {
            found.get_or_insert(tasks);
        }
    }
    found.ok_or("it has too few nodes")
}

fn number(text: &str) -> Result<usize, &'static str> {
    let digits = text.bytes().all(|byte| byte.is_ascii_digit());
    text.parse()
        .ok()
        .filter(|_| digits)
        .ok_or("a number is missing or too large")
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    #[test]
    fn the_first_host_keeps_its_zeros() {
        for (list, first) in [
            ("linux[1,2]", "linux1"),
            ("node[01-04]", "node01"),
            ("nodeA,nodeB[001,003],nodeC", "nodeA"),
            ("c427-032,c429-002", "c427-032"),
            ("rack[3-4]n[07,09].ib", "rack3n07.ib"),
        ] {
            assert_eq!(first_host(list).unwrap(), first);
        }
    }

    #[test]
    fn hosts_are_counted() {
        for (list, count) in [
            ("a", 1),
            ("a,b,c", 3),
            ("a,n[01-04,9],b", 7),
            ("r[3-4]n[7,9]", 4),
        ] {
            assert_eq!(count_hosts(list), count, "{list}");
        }
    }

    #[test]
    fn malformed_lists_are_refused() {
        for list in [
            "n[1-", "n[1-]", "n[]", "n[2-1]", "n[[1]]", "n1]", "", "a,", ",a", "a b", "a,n[x]",
        ] {
            assert!(first_host(list).is_err(), "{list}");
        }
        for list in [
            "",
            "2(x3",
            "2(x)",
            "x",
            "2,,1",
            "-1",
            "+1",
            "99999999999999999999",
        ] {
            assert!(tasks_on_node(list, 0).is_err(), "{list}");
        }
    }

    #[test]
    fn lists_too_large_to_expand_are_answered() {
        assert_eq!(first_host("n[1-1000000000]").unwrap(), "n1");
        assert_eq!(
            first_host(&"n[0-999999999]".repeat(20)).unwrap(),
            "n0".repeat(20)
        );
        assert_eq!(
            tasks_on_node("8(x1000000000000),3", 1_000_000_000_000),
            Ok(3)
        );
    }

    #[test]
    fn task_counts_repeat() {
        let counts: Vec<_> = (0..5)
            .map(|node| tasks_on_node("2(x3),1", node).ok())
            .collect();
        assert_eq!(counts, [Some(2), Some(2), Some(2), Some(1), None]);
    }

    /// A random entry of a host list, and every name that it stands for.
    fn entry(random: &mut Rng) -> (String, Vec<String>) {
        let (mut text, mut names) = (String::new(), vec![String::new()]);
        for _ in 0..random.usize(1..3) {
            let word = random.choice(["n", "gpu-", "r1.", "A_"]).unwrap();
            let (mut ranges, mut numbers) = (Vec::new(), Vec::new());
            for _ in 0..random.usize(0..3) {
                let (width, low) = (random.usize(1..5), random.u32(..120));
                let high = low + random.u32(..3);
                ranges.push(match low == high {
                    true => format!("{low:0width$}"),
                    false => format!("{low:0width$}-{high:0width$}"),
                });
                numbers.extend((low..=high).map(|number| format!("{number:0width$}")));
            }
            text += word;
            match ranges.is_empty() {
                true => numbers.push(String::new()),
                false => text += &format!("[{}]", ranges.join(",")),
            }
            let extend = |name| {
                numbers
                    .iter()
                    .map(move |number| format!("{name}{word}{number}"))
            };
            names = names.iter().flat_map(extend).collect();
        }
        (text, names)
    }

    #[test]
    fn the_first_host_is_that_of_the_expanded_list() {
        for seed in 0..2000 {
            let random = &mut Rng::with_seed(seed);
            let (texts, names): (Vec<_>, Vec<_>) =
                (0..random.usize(1..4)).map(|_| entry(random)).unzip();
            assert_eq!(
                first_host(&texts.join(",")).as_ref(),
                Ok(&names[0][0]),
                "seed {seed}"
            );
        }
    }

    #[test]
    fn task_counts_survive_compression() {
        for seed in 0..2000 {
            let mut random = Rng::with_seed(seed);
            let counts: Vec<_> = (0..random.usize(1..20))
                .map(|_| random.usize(1..4))
                .collect();
            let runs = counts.chunk_by(PartialEq::eq).map(|run| match run.len() {
                1 => run[0].to_string(),
                length => format!("{}(x{length})", run[0]),
            });
            let list = runs.collect::<Vec<_>>().join(",");
            for node in 0..=counts.len() {
                assert_eq!(
                    tasks_on_node(&list, node).ok(),
                    counts.get(node).copied(),
                    "seed {seed}"
                );
            }
        }
    }

    #[test]
    fn any_text_gives_a_plain_name_or_an_error() {
        let alphabet: Vec<_> = "n019[],-(x) é\0".chars().collect();
        for seed in 0..50_000 {
            let mut random = Rng::with_seed(seed);
            let text: String = (0..random.usize(..12))
                .map(|_| random.choice(&alphabet).unwrap())
                .collect();
            if let Ok(host) = first_host(&text) {
                let plain = host.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
                assert!(plain && !host.is_empty(), "seed {seed}");
            }
            if let Ok(tasks) = tasks_on_node(&text, random.usize(..3)) {
                assert!(text.contains(&tasks.to_string()), "seed {seed}");
            }
        }
    }
}
