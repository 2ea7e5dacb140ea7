//! `gpucomm compat`.

use crate::{gpucomm, json, prints, text};

#[test]
fn takes_versions_as_people_type_them() {
    for (arguments, expected) in [
        ("--nvshmem 2.6 --cuda 11.4", "ok"),
        ("--nvshmem v2.6.0 --cuda 12", "fail"),
        ("--nvshmem 2.8 --cuda 11.2", "warn"),
        ("--nccl 2.18.3-1 --cuda 12.0 --driver 525.60.13", "warn"),
        ("--nccl 2.18.3-1+cuda12.0 --driver R535", "ok"),
        ("--nccl 2.28.9+cuda13.0 --driver 580.65.06", "ok"),
        (
            "--nccl 2.28.9+cuda13.0 --cuda 12.8 --driver 570.86.10",
            "fail",
        ),
        ("--cuda 13.0 --driver 12.8", "fail"),
        ("--nccl 2.28.9+cuda13.0 --driver 12020", "fail"),
        ("--nccl 21003", "fail"),
        ("--nccl 22705 --cuda 12080 --driver 570.86.10", "ok"),
        ("--nvshmem 3.1.7 --gpu sm_90a", "ok"),
        ("--nvshmem 3.1.7 --gpu Blackwell", "fail"),
        ("--nvshmem 3.1.7 --gpu 6.1", "fail"),
        ("--nvshmem 3.4.5 --nccl 2.99 --gdrcopy 2.4", "warn"),
    ] {
        let answer = json(
            &mut gpucomm(&format!("compat {arguments}")),
            i32::from(expected == "fail"),
        );
        assert_eq!(answer["status"], expected, "{arguments}: {answer}");
        assert!(
            expected == "ok" || answer["findings"][0]["status"] == expected,
            "{answer}"
        );
    }
}

#[test]
fn a_failure_gives_the_versions_that_would_work() {
    prints(
        &mut gpucomm("compat --nvshmem 2.6 --cuda 12.0"),
        1,
        &["11.0 to 11.8", "NVSHMEM 2.8"],
    );
}

#[test]
fn wrong_usage_exits_with_2() {
    for arguments in [
        "",
        "--json",
        "--nccl latest",
        "--nccl 2.18+cudaX",
        "--driver 2.x",
        "--gpu fast",
    ] {
        text(&mut gpucomm(&format!("compat {arguments}")), 2);
    }
}

#[test]
fn the_table_in_the_docs_is_the_matrix() {
    let page = std::fs::read_to_string(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../docs/installing.md"
    ))
    .unwrap();
    let table = text(&mut gpucomm("compat --table"), 0);
    assert!(
        page.contains(&format!("\n\n{table}\n")),
        "replace the table in docs/installing.md with:\n{table}"
    );
}
