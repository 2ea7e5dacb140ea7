//! The newest real library, as far as it goes without a GPU.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use gpucomm_testing::Simulation;
use nccl::Parameter;

use crate::assert_error;

fn lib_dir(wheel: &str) -> PathBuf {
    let wheels = std::env::var_os("GPUCOMM_TEST_WHEELS").expect("GPUCOMM_TEST_WHEELS is set");
    Path::new(&wheels).join(wheel).join("nvidia/nccl/lib")
}

const WHEELS: &[&str] = gpucomm_locate::Component::Nccl.releases().wheels;
const NEWEST: &str = WHEELS.last().unwrap();

#[test]
#[ignore = "needs the wheels"]
fn every_exported_function_is_wrapped_or_listed_with_a_reason() -> anyhow::Result<()> {
    let mut exported = BTreeSet::new();
    for wheel in WHEELS {
        let library = lib_dir(wheel).join("libnccl.so.2");
        let symbols = Command::new("nm")
            .args(["-D", "--defined-only"])
            .arg(library)
            .output()?;
        let symbols = String::from_utf8(symbols.stdout)?;
        let functions = symbols
            .lines()
            .filter_map(|line| line.split_once(" W nccl").or(line.split_once(" T nccl")));
        exported.extend(functions.map(|(_, name)| format!("nccl{name}")));
    }
    assert!(exported.len() >= 72, "{exported:?}");

    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut source = String::new();
    for file in glob::glob(concat!(env!("CARGO_MANIFEST_DIR"), "/src/**/*.rs"))? {
        source += &std::fs::read_to_string(file?)?;
    }
    let page = std::fs::read_to_string(root.join("../docs/nccl.md"))?;
    for row in page.lines().filter(|line| line.starts_with("| `nccl")) {
        let (names, verdict) = row[1..].split_once('|').unwrap();
        for name in names.split('`').skip(1).step_by(2) {
            assert!(
                exported.remove(name),
                "{name} is not exported, or is listed twice"
            );
            // The loader asks for the version on the crate's behalf.
            let is_called = name == "ncclGetVersion"
                || source.contains(&format!(".{name}()"))
                || source.contains(&format!("collective!({name} |"))
                || source.contains(&format!("| {name}:"))
                || source.contains(&format!("=> {name},"));
            assert_eq!(is_called, !verdict.contains("Not wrapped: "), "{name}");
        }
    }
    assert!(
        exported.is_empty(),
        "docs/nccl.md does not list {exported:?}"
    );
    Ok(())
}

#[test]
#[ignore = "needs the wheels"]
fn the_real_library_reports_its_settings_and_takes_a_key() {
    let real = Simulation::new(1)
        .env("NCCL_LIB_DIR", lib_dir(NEWEST))
        .env("GPUCOMM_SIM_CUDA", "12.9");
    real.env("NCCL_DEBUG_FILE", "/dev/null").run(|_| {
        assert!(NEWEST.ends_with(&format!("-{}", nccl::version()?)));
        assert!(Parameter::keys()?.contains(&"NCCL_DEBUG_FILE".into()));
        assert_eq!(Parameter::text_of("NCCL_DEBUG_FILE")?, "/dev/null");
        assert_eq!(
            Parameter::new("NCCL_DEBUG_FILE")?.get::<String>()?,
            "/dev/null"
        );
        let level = Parameter::new("NCCL_DEBUG_LEVELS")?;
        assert_eq!(level.get::<Vec<u8>>()?, level.get::<u32>()?.to_ne_bytes());
        assert_error(level.get::<i8>(), &["ncclParamGetI8 failed"]);
        assert_error(level.get::<String>(), &["ncclParamGetStr failed"]);
        assert_error(
            Parameter::new("NCCL_NO_SUCH_SETTING"),
            &["ncclParamBind failed"],
        );
        assert_error(nccl::set_encryption_key(Some("a\0b")), &["NUL"]);
        Ok(nccl::set_encryption_key(None)?)
    });
}
