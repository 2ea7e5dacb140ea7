//! Text as people paste it gives the clean text's result, or names the line at fault.

use crate::*;

fn each_line(edit: impl Fn(&str) -> String) -> String {
    TABLE.lines().map(|line| edit(line) + "\n").collect()
}

fn underlined(escape: &str) -> String {
    TABLE
        .replacen("GPU0", &format!("{escape}[4mGPU0"), 1)
        .replacen("NUMA ID", &format!("NUMA ID{escape}[0m"), 1)
}

#[test]
fn damage_that_loses_nothing_changes_nothing() {
    let peer_access = "\tGPU0\tGPU1\tGPU2\n GPU0\tX\tOK\tNS\n GPU1\tOK\tX\tNS\n GPU2\tNS\tNS\tX\n";
    let clean = json(TABLE);
    for (name, text) in [
        ("spaces", TABLE.replace('\t', "    ")),
        ("no-break spaces", TABLE.replace(['\t', ' '], "\u{a0}")),
        ("colour", underlined("\x1b")),
        ("colour without its escape", underlined("")),
        ("colour spelled out", underlined("^[")),
        ("CRLF", TABLE.replace('\n', "\r\n")),
        ("CR", TABLE.replace('\n', "\r")),
        ("byte-order mark", format!("\u{feff}{}", TABLE.trim())),
        (
            "prompts",
            format!("me@GPU0-box:~$ nvidia-smi topo -m\n{TABLE}me@GPU0-box:~$ "),
        ),
        (
            "prose",
            format!("GPU0 is slow for me:\n{TABLE}GPU0 X is what I see"),
        ),
        ("shell comments", each_line(|line| format!("# {line}"))),
        ("C++ comments", each_line(|line| format!("//{line}"))),
        (
            "block comment",
            format!("/*\n{}*/", each_line(|line| format!(" * {line}"))),
        ),
        ("quotation", each_line(|line| format!("> > {line}"))),
        ("fences", format!("```console\n{TABLE}```")),
        (
            "fences on the same lines",
            format!("```{}```", TABLE.trim()),
        ),
        (
            "Markdown table",
            each_line(|line| format!("|{}|", line.replace('\t', "|"))),
        ),
        ("empty lines", TABLE.replace('\n', "\n\n")),
        ("old word for SYS", TABLE.replace("SYS", "SOC")),
        ("header without tabs", TABLE.replacen('\t', "", 7)),
        ("no header", TABLE.split_once('\n').unwrap().1.to_owned()),
        ("peer access above", format!("{peer_access}{TABLE}")),
        ("peer access below", format!("{TABLE}{peer_access}")),
    ] {
        let output = topo(text, &["--json"]);
        let read = serde_json::from_slice::<Value>(&output.stdout).ok();
        assert_eq!(
            read.as_ref(),
            Some(&clean),
            "{name}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
    }
}

#[test]
fn utf_16_is_read() {
    for unit in [u16::to_le_bytes, u16::to_be_bytes] {
        let bytes: Vec<_> = format!("\u{feff}{TABLE}")
            .encode_utf16()
            .flat_map(unit)
            .collect();
        assert_eq!(json(bytes), json(TABLE));
    }
}

#[track_caller]
fn refused(text: &str, message: &str) {
    let output = topo(text, &[]);
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(errors.contains(message), "wanted {message}, got {errors}");
    assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0));
}

#[test]
fn a_changed_cell_names_its_line() {
    for (from, to, message) in [
        ("PHB", "PHX", "line 3: `PHX` under `NIC0` is not a path"),
        ("\tPHB", "", "line 3: `GPU1` has 5 paths for 6 devices"),
        ("\tPHB", "\tPHB\tPHB", "line 3: `GPU1` has 7 paths"),
        ("\tPHB", "\nPHB", "line 3: `GPU1` has 3 paths"),
        (
            "PHB",
            "PIX",
            "line 5: the path from `NIC0` to `GPU1` is PHB, but line 3 says PIX",
        ),
        ("NV4\t X ", " X \tNV4", "line 3: X belongs under `GPU1`"),
        ("PHB", "NV2", "line 3: NVLinks join only GPUs"),
        ("\nGPU2", "\nGPU7", "line 4: `GPU7` is not a column"),
        ("\nGPU2", "\nGPU1", "line 4: a second row for `GPU1`"),
        ("NIC2", "NIC1", "line 1: `NIC1` appears twice"),
    ] {
        refused(&TABLE.replacen(from, to, 1), message);
    }
}

#[test]
fn a_missing_or_extra_part_names_its_line() {
    let rows: Vec<_> = TABLE.lines().filter(|it| !it.starts_with("GPU2")).collect();
    refused(
        &rows.join("\n"),
        "line 1: there is a column for GPU2 but no row",
    );
    refused(
        &TABLE.replace("mlx5_4", ""),
        "line 16: no device name follows",
    );
    refused(
        &format!("{TABLE}NIC0: other"),
        "line 19: a second name for NIC0",
    );
    refused(&TABLE.repeat(2), "line 20: a second row for GPU0");
    refused("\nbash: nvidia-smi: command not found", "line 2: no row");
    refused("", "it is empty");
}

#[test]
fn input_above_1_mib_is_refused() {
    let padded = |length: usize| TABLE.to_owned() + &"\n".repeat(length - TABLE.len());
    assert_eq!(json(padded(1 << 20)), json(TABLE));
    refused(&padded((1 << 20) + 1), "larger than 1 MiB");
}

#[test]
fn a_header_with_endless_columns_is_refused() {
    let columns: Vec<_> = (0..50_000).map(|gpu| format!("GPU{gpu} ")).collect();
    let text = columns.concat() + "\nGPU0 X";
    refused(&text, "line 1: more than 512 devices");
}

#[test]
fn a_table_in_markdown_or_behind_a_logs_prefix_is_the_same_table() {
    let behind = |prefix: &str| -> String {
        let line = |(number, line): (usize, _)| {
            format!("{}{line}\n", prefix.replace('#', &number.to_string()))
        };
        TABLE.lines().enumerate().map(line).collect()
    };
    let bold = TABLE
        .replace("\nGPU0", "\n| **GPU0**")
        .replace("\nNIC1", "\n| `NIC1`")
        .replace('\t', " | ");
    for text in [
        bold,
        behind("0: "),
        behind("[1,0]<stdout>:"),
        behind("2026-01-02 03:04:# INFO "),
    ] {
        assert_eq!(
            printed(&text, &["--json"]),
            printed(TABLE, &["--json"]),
            "{text}"
        );
    }
}

#[test]
fn a_grace_tray_has_two_sockets() {
    let tray = "GPU0 GPU1 NIC0 NIC1 CPU Affinity NUMA Affinity
        GPU0 X NV18 SYS SYS 0-71 0,3-9
        GPU1 NV18 X SYS SYS 72-143 1,19-25
        NIC0 SYS SYS X SYS
        NIC1 SYS SYS SYS X";
    let text = printed(tray, &[]);
    assert!(
        text.contains("NUMA node 1") && !text.contains("Socket 2"),
        "{text}"
    );
}
