//! Undoes what terminals, editors and forums do to pasted text.

use std::io::Read;

use anyhow::{Result, ensure};

use crate::terminal::plain;

const MAX_BYTES: u64 = 1 << 20;

/// Reads text in UTF-8, or in the UTF-16 with a byte-order mark that PowerShell writes.
pub(super) fn read(input: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    input.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_BYTES,
        "larger than 1 MiB; give only the output of `nvidia-smi topo -m`"
    );
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// A line with colour codes, comment marks and table borders gone.
pub(super) struct Line {
    /// Counted from 1, as editors do.
    pub number: usize,
    pub words: Vec<String>,
}

/// The lines that hold anything.
pub(super) fn lines(text: &str) -> Vec<Line> {
    let text = text.replace("\r\r\n", "\n").replace("\r\n", "\n");
    let line = |(number, text)| {
        let text = without_colour(text).replace(['\u{feff}', '\u{200b}'], "");
        let text = text
            .trim_start_matches(|c: char| c.is_whitespace() || "#/*>;%!-`'\"".contains(c))
            .trim_end_matches(|c: char| c.is_whitespace() || c == '`');
        let text = text.strip_prefix("<!--").unwrap_or(text);
        let text = ["*/", "-->", "\"\"\"", "'''"]
            .iter()
            .fold(text, |text, end| text.strip_suffix(end).unwrap_or(text));
        let words = text.split(|c: char| c.is_whitespace() || c == '|');
        let words = words.map(|word| word.trim_matches(['*', '`', '_']));
        let words: Vec<_> = words.filter(|word| !word.is_empty()).map(plain).collect();
        (!words.is_empty()).then_some(Line { number, words })
    };
    (1..)
        .zip(text.split(['\n', '\r']))
        .filter_map(line)
        .collect()
}

/// Takes from each line what stands before `GPU0 X`, such as a rank or a time, with any digits.
pub(super) fn without_log_prefix(text: &str) -> Option<String> {
    let prefix = text.lines().find_map(|line| {
        let (before, after) = line.split_once("GPU0")?;
        let is_row = without_colour(after).split_whitespace().next() == Some("X");
        is_row.then(|| before.trim_end())
    })?;
    let is_digit = |c: char| c.is_ascii_digit();
    let strip = |line: &'_ str| -> Option<usize> {
        let mut rest = line;
        for c in prefix.chars() {
            rest = match c {
                '0'..='9' => rest.trim_start_matches(is_digit),
                _ if c.is_whitespace() => rest.trim_start(),
                _ => rest.strip_prefix(c)?,
            };
        }
        Some(line.len() - rest.len())
    };
    let lines = text.split_inclusive('\n');
    Some(
        lines
            .map(|line| &line[strip(line.trim_end()).unwrap_or(0)..])
            .collect(),
    )
}

/// Removes `ESC [ 4 m` and its kin, also where the escape byte was lost or spelled out.
fn without_colour(line: &str) -> String {
    const ESCAPES: [&str; 9] = [
        "\x1b", "^[", "\\x1b", "\\033", "\\u001b", "\\e", "␛", "←", "\u{fffd}",
    ];
    let mut clean = String::new();
    let mut rest = line;
    while let Some((before, after)) = rest.split_once('[') {
        clean.push_str(before);
        let end = after.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';' || c == '?');
        let escape = ESCAPES.iter().find(|escape| clean.ends_with(**escape));
        let is_code = match escape {
            Some(_) => end.starts_with(|c: char| c.is_ascii_alphabetic()),
            None => end.starts_with('m') && end.len() < after.len(),
        };
        if is_code {
            clean.truncate(clean.len() - escape.map_or(0, |escape| escape.len()));
            rest = &end[1..];
        } else {
            clean.push('[');
            rest = after;
        }
    }
    clean + rest
}
