//! Saving an SVG picture.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

pub(crate) fn save(file: &Path, picture: &str) -> Result<()> {
    check(file)?;
    fs::write(file, picture).with_context(|| format!("cannot write {}", file.display()))
}

/// Refuses a file that holds anything but an earlier picture, such as the only copy of a table.
pub(crate) fn check(file: &Path) -> Result<()> {
    holds_no_other(file).with_context(|| format!("cannot write {}", file.display()))
}

fn holds_no_other(file: &Path) -> Result<()> {
    let mut start = Vec::new();
    if file.is_file() {
        File::open(file)?.take(4096).read_to_end(&mut start)?;
    }
    let text = String::from_utf8_lossy(&start);
    let tags = text.trim_start_matches('\u{feff}').split_inclusive('>');
    let is_prologue = |tag: &str| tag.starts_with("<?") || tag.starts_with("<!");
    let first = tags.map(str::trim).find(|tag| !is_prologue(tag));
    ensure!(
        start.is_empty() || first.is_some_and(|tag| tag.starts_with("<svg")),
        "it exists and is no SVG picture; give --svg another name, or remove the file"
    );
    Ok(())
}
