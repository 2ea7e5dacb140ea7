//! The drawings, for the terminal and in SVG.

use crate::*;

fn picture(table: &str) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    printed(table, &["--svg", file.path().to_str().unwrap()]);
    std::fs::read_to_string(file).unwrap()
}

fn labels(picture: &str) -> Vec<String> {
    let document = roxmltree::Document::parse(picture).unwrap();
    let texts = document
        .descendants()
        .filter(|node| node.has_tag_name("text"));
    texts.map(|node| node.text().unwrap().to_owned()).collect()
}

#[test]
fn a_picture_replaces_only_a_picture() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let options = ["--svg", file.path().to_str().unwrap()];
    let edited = "<?xml version=\"1.0\"?>\n<!-- edited -->\n<svg/>";
    for (before, is_replaced) in [
        (TABLE, false),
        ("<html><svg/></html>", false),
        (&picture(TABLE), true),
        (edited, true),
    ] {
        std::fs::write(&file, before).unwrap();
        let output = topo(TABLE, &options);
        let after = std::fs::read_to_string(&file).unwrap();
        if is_replaced {
            assert_eq!((output.status.code(), after), (Some(0), picture(TABLE)));
        } else {
            assert_eq!((output.status.code(), &*after), (Some(2), before));
            assert!(String::from_utf8_lossy(&output.stderr).contains("is no SVG"));
        }
    }
}

#[test]
fn the_terminal_shows_sockets_switches_links_and_the_setting() {
    let expected = "\
Socket 0  NUMA node 0, CPUs 0-15,32-47
├─ PCIe switch
│  ├─ GPU0
│  ├─ mlx5_10
│  └─ mlx5_1
└─ Host bridge
   ├─ GPU1
   └─ mlx5_4
Socket 1  NUMA node 1, CPUs 16-31,48-63
└─ GPU2

Between GPUs
  GPU0 to GPU1  NV4   4 NVLinks
  GPU0 to GPU2  SYS   slowest: crosses sockets
  GPU1 to GPU2  SYS   slowest: crosses sockets

Nearest NIC
  GPU0  mlx5_10  PIX   one PCIe switch
  GPU1  mlx5_4   PHB   slow: crosses a host bridge
  GPU2  mlx5_4   SYS   slowest: crosses sockets

  export NCCL_IB_HCA='=mlx5_4,mlx5_10,mlx5_1'
";
    assert_eq!(printed(TABLE, &[]), expected);
}

#[test]
fn gpus_joined_only_by_nvlink_are_placed_by_their_cpus() {
    let table =
        "GPU0 GPU1 GPU2 CPU Affinity\nGPU0 X NV6 NV6 0-7\nGPU1 NV6 X NV6 8-15\nGPU2 NV6 NV6 X 0-7";
    let drawing = printed(table, &[]);
    assert!(
        drawing.starts_with("Socket 0  CPUs 0-7\n├─ GPU0\n└─ GPU2\nSocket 1  CPUs 8-15\n└─ GPU1\n"),
        "{drawing}"
    );
    assert!(drawing.contains("6 NVLinks between any two"), "{drawing}");
}

#[test]
fn the_picture_marks_slow_paths_and_only_those() {
    let slow = labels(&picture(TABLE));
    for label in [
        "GPU2",
        "PCIe switch",
        "NV4",
        "nearest NIC: mlx5_4 (PHB, slow)",
        "slowest: between sockets",
    ] {
        assert!(
            slow.iter().any(|text| text == label),
            "no {label} in {slow:?}"
        );
    }
    let fast = picture("GPU0 NIC0 CPU Affinity\nGPU0 X PIX 0-7");
    assert!(!fast.contains("slow"), "{fast}");
}

#[test]
fn names_stay_plain_text() {
    let table = TABLE.replace("mlx5_4", "<b>&'$(id)\x1b]0;x\x07\u{202e}");
    let shown = "<b>&'$(id)\u{fffd}]0;x\u{fffd}\u{fffd}";
    assert!(labels(&picture(&table)).iter().any(|label| label == shown));
    let drawing = printed(&table, &[]);
    assert!(
        drawing.contains(shown) && !drawing.contains("export"),
        "{drawing}"
    );
}
