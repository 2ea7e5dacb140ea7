//! Reads the output of `nvidia-smi topo -m`.

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use super::model::{Device, Kind, Link, MAX_DEVICES, PciPath, Topology, is_numbered};
use super::paste::{self, Line};

/// The cells of `nvidia-smi topo -p2p`, whose table often sits beside ours in a bug report.
const PEER_ACCESS: [&str; 7] = ["OK", "CNS", "GNS", "TNS", "NS", "DR", "U"];

#[derive(Clone, Copy, PartialEq)]
enum Cell {
    Itself,
    Pci(PciPath),
    NvLinks(u32),
}

impl Cell {
    fn parse(word: &str) -> Option<Self> {
        Some(match word {
            "X" => Self::Itself,
            "PIX" => Self::Pci(PciPath::Switch),
            "PXB" => Self::Pci(PciPath::Switches),
            "PHB" => Self::Pci(PciPath::HostBridge),
            "NODE" => Self::Pci(PciPath::HostBridges),
            "SYS" | "SOC" => Self::Pci(PciPath::Sockets),
            _ if is_numbered(word, "NV") => Self::NvLinks(word[2..].parse().ok()?),
            _ => return None,
        })
    }
}

struct Row<'a> {
    line: &'a Line,
    cells: Vec<Cell>,
}

pub(super) fn parse(text: &str) -> Result<Topology> {
    let mut lines = paste::lines(text);
    if !lines.iter().any(starts_table)
        && let Some(text) = paste::without_log_prefix(text)
    {
        lines = paste::lines(&text);
    }
    let mut starts = (0..lines.len()).filter(|&i| starts_table(&lines[i]));
    let start = starts.next().with_context(|| no_table(&lines))?;
    if let Some(second) = starts.next() {
        let number = lines[second].number;
        bail!("line {number}: a second row for GPU0; give one machine's table at a time");
    }
    let (above, below) = lines.split_at(start);
    let ends_table =
        |line: &Line| line.words.iter().any(|word| word == "Legend:") || is_header(line);
    let end = below.iter().position(ends_table).unwrap_or(below.len());
    let (body, legend) = below.split_at(end);

    let header = above.iter().rfind(|line| is_header(line));
    let labels = match header {
        Some(header) => column_labels(header),
        None => body
            .iter()
            .filter(|line| is_row(line))
            .map(|line| line.words[0].as_str())
            .collect(),
    };
    let header_number = header.unwrap_or(&lines[start]).number;
    ensure!(
        labels.len() <= MAX_DEVICES,
        "line {header_number}: more than {MAX_DEVICES} devices"
    );
    if let Some(twice) = labels.iter().duplicates().next() {
        bail!("line {header_number}: {} appears twice", quoted(twice));
    }

    let rows = read_rows(body, &labels)?;
    let mut devices = Vec::new();
    for (&label, row) in labels.iter().zip(&rows) {
        let is_gpu = is_numbered(label, "GPU");
        // A NIC's row only repeats what the GPUs' rows say of it, so people cut those.
        ensure!(
            row.is_some() || !is_gpu,
            "line {header_number}: there is a column for {label} but no row; paste the whole table"
        );
        let affinity = row
            .as_ref()
            .map_or(&[][..], |row| &row.line.words[labels.len() + 1..]);
        let is_cpu_list =
            |word: &&String| word.chars().all(|c| c.is_ascii_digit() || ",-".contains(c));
        devices.push(Device {
            kind: if is_gpu { Kind::Gpu } else { Kind::Nic },
            name: device_name(label, body.iter().chain(legend))?,
            model: None,
            fabric: None,
            cpus: affinity.first().filter(is_cpu_list).cloned(),
            // Grace lists the nodes of its GPUs' memory after that of the CPU.
            numa_node: affinity
                .get(1)
                .and_then(|nodes| nodes.split([',', '-']).next()?.parse().ok()),
        });
    }
    check_symmetry(&rows, &labels)?;

    Ok(Topology::new(devices, |a, b| {
        let cell = |from: usize, to: usize| Some(rows[from].as_ref()?.cells[to]);
        match cell(a, b).or(cell(b, a)) {
            Some(Cell::Pci(path)) => Link {
                pci: Some(path),
                nvlinks: 0,
            },
            Some(Cell::NvLinks(nvlinks)) => Link { pci: None, nvlinks },
            Some(Cell::Itself) | None => Link::default(),
        }
    }))
}

fn starts_table(line: &Line) -> bool {
    let other_table = line
        .words
        .iter()
        .any(|word| PEER_ACCESS.contains(&word.as_str()));
    let prose = line
        .words
        .get(2)
        .is_some_and(|word| word.starts_with(char::is_lowercase));
    line.words[0] == "GPU0" && is_row(line) && !other_table && !prose
}

fn is_row(line: &Line) -> bool {
    line.words
        .get(1)
        .is_some_and(|word| Cell::parse(word).is_some())
}

/// A header may follow a prompt on its line, and older drivers print no affinity columns.
fn is_header(line: &Line) -> bool {
    let Some(first) = line.words.iter().position(|word| word.starts_with("GPU0")) else {
        return false;
    };
    let names_more = line
        .words
        .get(1)
        .is_none_or(|word| word == "GPU1" || word == "NIC0");
    !is_row(line) && (first == 0 && names_more || line.words.iter().any(|word| word == "Affinity"))
}

fn no_table(lines: &[Line]) -> String {
    let advice = "give the output of `nvidia-smi topo -m`, with tabs or spaces between its cells";
    let mentions_gpu = |line: &&Line| line.words.iter().any(|word| word.contains("GPU0"));
    let suspect = lines
        .iter()
        .filter(mentions_gpu)
        .find(|line| !is_header(line));
    match suspect
        .or(lines.iter().find(mentions_gpu))
        .or(lines.first())
    {
        Some(line) => format!(
            "line {}: no row that begins `GPU0 X` here or below; {advice}",
            line.number
        ),
        None => format!("it is empty; {advice}"),
    }
}

/// The device columns. Where tabs were lost, `GPU6GPU7mlx5_0` is three of them.
fn column_labels(header: &Line) -> Vec<&str> {
    let words = header
        .words
        .iter()
        .skip_while(|word| !word.starts_with("GPU0"));
    let mut labels = Vec::new();
    for mut word in words.map(String::as_str) {
        while let Some(length) = leading_label(word) {
            labels.push(&word[..length]);
            word = &word[length..];
        }
        match word {
            "CPU" | "NUMA" | "GPU" => break,
            "" => {}
            name => labels.push(name),
        }
    }
    labels
}

fn leading_label(word: &str) -> Option<usize> {
    let number = ["GPU", "NIC", "mlx4_", "mlx5_"]
        .iter()
        .find_map(|prefix| word.strip_prefix(prefix))?;
    let rest = number.trim_start_matches(|c: char| c.is_ascii_digit());
    let ends_here =
        word.starts_with(['G', 'N']) || rest.is_empty() || rest.starts_with("mlx") || rest == "CPU";
    (rest.len() < number.len() && ends_here).then_some(word.len() - rest.len())
}

/// The row for each column, where there is one.
fn read_rows<'a>(body: &'a [Line], labels: &[&str]) -> Result<Vec<Option<Row<'a>>>> {
    let mut rows: Vec<Option<Row>> = labels.iter().map(|_| None).collect();
    for line in body {
        let (number, label) = (line.number, quoted(&line.words[0]));
        let Some(index) = labels.iter().position(|&column| column == line.words[0]) else {
            ensure!(
                !is_row(line),
                "line {number}: {label} is not a column of the header"
            );
            continue;
        };
        ensure!(
            rows[index].is_none(),
            "line {number}: a second row for {label}"
        );

        let cells: Vec<_> = line.words[1..]
            .iter()
            .map_while(|word| Cell::parse(word))
            .collect();
        let next = line
            .words
            .get(1 + cells.len())
            .filter(|_| cells.len() < labels.len());
        if let Some(word) = next.filter(|word| !word.starts_with(|c: char| c.is_ascii_digit())) {
            bail!(
                "line {number}: {} under {} is not a path (X, NV#, PIX, PXB, PHB, NODE, SYS or SOC)",
                quoted(word),
                quoted(labels[cells.len()])
            );
        }
        ensure!(
            cells.len() == labels.len(),
            "line {number}: {label} has {} paths for {} devices; is the table cut or wrapped?",
            cells.len(),
            labels.len()
        );
        for (column, cell) in cells.iter().enumerate() {
            let other = quoted(labels[column]);
            ensure!(
                (*cell == Cell::Itself) == (column == index),
                "line {number}: X belongs under {label} and nowhere else, but see the column {other}"
            );
            ensure!(
                !matches!(cell, Cell::NvLinks(_))
                    || [index, column]
                        .iter()
                        .all(|&i| is_numbered(labels[i], "GPU")),
                "line {number}: NVLinks join only GPUs, not {label} and {other}"
            );
        }
        rows[index] = Some(Row { line, cells });
    }
    Ok(rows)
}

/// Each path is given twice. If a GPU's disagree, one was edited and we cannot tell which.
fn check_symmetry(rows: &[Option<Row>], labels: &[&str]) -> Result<()> {
    for (a, b) in super::model::pairs(rows.len()).filter(|&(a, _)| is_numbered(labels[a], "GPU")) {
        let (Some(first), Some(second)) = (&rows[a], &rows[b]) else {
            continue;
        };
        ensure!(
            first.cells[b] == second.cells[a],
            "line {}: the path from {} to {} is {}, but line {} says {}",
            second.line.number,
            quoted(labels[b]),
            quoted(labels[a]),
            second.line.words[1 + a],
            first.line.number,
            first.line.words[1 + b],
        );
    }
    Ok(())
}

/// What the NIC legend calls `label`; `NIC0` need not be `mlx5_0`.
fn device_name<'a>(label: &str, lines: impl Iterator<Item = &'a Line>) -> Result<String> {
    let mut name: Option<String> = None;
    for line in lines.filter(|line| is_numbered(label, "NIC") && line.words[0].starts_with(label)) {
        let text = line.words.join(" ");
        let Some(given) = text[label.len()..]
            .trim_start()
            .strip_prefix(':')
            .map(str::trim)
        else {
            continue;
        };
        let number = line.number;
        ensure!(
            !given.is_empty(),
            "line {number}: no device name follows `{label}:`"
        );
        ensure!(
            name.is_none_or(|name| name == given),
            "line {number}: a second name for {label}"
        );
        name = Some(given.to_owned());
    }
    Ok(name.unwrap_or_else(|| label.to_owned()))
}

fn quoted(word: &str) -> String {
    format!("`{word:.40}`")
}
