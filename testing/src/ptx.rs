//! Checks of the PTX that the crates ship, with the toolkit that `scripts/test` installs.

use std::fs;
use std::path::Path;
use std::process::Command;

/// Panics unless `kernels.ptx` in `folder` is what `kernels.cu` there compiles to, and assembles.
/// With `GPUCOMM_TEST_BLESS` set, it writes that file first.
///
/// `header` takes the place of nvcc's. It names the oldest dialect that has every instruction which
/// the source needs.
pub fn assert_matches_source(folder: impl AsRef<Path>, header: &str) {
    let folder = folder.as_ref();
    let source = fs::read_to_string(folder.join("kernels.cu")).unwrap();
    let compiled = run("nvcc", &["-ptx", "-arch=sm_75"], "kernels.cu", &source);
    let mut ptx = header.to_owned();
    let lines = compiled.lines().map(str::trim);
    for line in lines.skip_while(|line| !line.starts_with(".address_size")) {
        let is_remark = line.starts_with("//") && line != "// PROGRAMMATIC";
        // Old drivers do not know this hint.
        if !line.is_empty() && !is_remark && !line.contains("used_bytes_mask") {
            ptx += &without_path_hash(line);
            ptx.push('\n');
        }
    }
    let shipped = folder.join("kernels.ptx");
    if std::env::var_os("GPUCOMM_TEST_BLESS").is_some() {
        fs::write(&shipped, &ptx).unwrap();
    }
    assert!(
        ptx == fs::read_to_string(&shipped).unwrap(),
        "{} does not match its source: set GPUCOMM_TEST_BLESS to write it again",
        shipped.display()
    );
    assert_assembles(&ptx, "sm_75");
}

/// Panics unless `ptx` assembles for `architecture`.
pub fn assert_assembles(ptx: &str, architecture: &str) {
    run("ptxas", &["-arch", architecture], "kernels.ptx", ptx);
}

/// nvcc puts eight digits of a hash of the source's path into the names of internal symbols.
fn without_path_hash(line: &str) -> String {
    match line.split_once("_INTERNAL_") {
        Some((before, after)) => format!("{before}_INTERNAL_00000000{}", &after[8..]),
        None => line.to_owned(),
    }
}

/// Each run has a new folder, so output that depends on its path never matches.
fn run(program: &str, options: &[&str], name: &str, text: &str) -> String {
    let home = std::env::var("CUDA_HOME").expect("CUDA_HOME names the toolkit");
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(name), text).unwrap();
    let output = Command::new(Path::new(&home).join("nvidia/cu13/bin").join(program))
        .current_dir(&folder)
        .args(options)
        .args([name, "-o", "output"])
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8_lossy(&fs::read(folder.path().join("output")).unwrap()).into_owned()
}
