//! The PTX that the crate ships is what its source compiles to.

use std::path::Path;
use std::process::Command;

/// The oldest dialect that has every instruction which the source needs.
const HEADER: &str = "// Made from kernels.cu.\n.version 6.0\n.target sm_60\n";

fn run(program: &str, arguments: &[&str]) -> String {
    let home = std::env::var("CUDA_HOME").expect("CUDA_HOME names the toolkit");
    let output = Command::new(Path::new(&home).join("nvidia/cu13/bin").join(program))
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/kernels"))
        .args(arguments)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
#[ignore = "needs the nvcc that scripts/test installs"]
fn the_ptx_matches_its_source() {
    let compiled = run(
        "nvcc",
        &["-ptx", "-arch=sm_75", "kernels.cu", "-o", "/dev/stdout"],
    );
    let body = &compiled[compiled.find(".address_size").unwrap()..];
    let is_code = |line: &&str| !line.trim().is_empty() && !line.trim().starts_with("//");
    let lines = body
        .lines()
        .filter(is_code)
        .map(|line| format!("{}\n", line.trim_end()));
    let ptx = HEADER.to_owned() + &lines.collect::<String>();
    let shipped = concat!(env!("CARGO_MANIFEST_DIR"), "/src/kernels/kernels.ptx");
    if std::env::var_os("GPUCOMM_TEST_BLESS").is_some() {
        std::fs::write(shipped, &ptx).unwrap();
    }
    assert!(
        ptx == std::fs::read_to_string(shipped).unwrap(),
        "set GPUCOMM_TEST_BLESS"
    );
    run("ptxas", &["-arch=sm_75", "kernels.ptx", "-o", "/dev/null"]);
}
