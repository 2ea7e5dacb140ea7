use std::env;

use tempfile::TempDir;

use super::*;
use crate::toolchain::parse_architectures;

const CALLS_NVSHMEM: &str = r#"
#include <nvshmem.h>
#include "my value.h"
extern "C" __global__ void greet(int *inbox) { nvshmem_int_p(inbox, VALUE + EXTRA, 0); }
"#;

/// A folder with a space in its name, and `text` in it as `greet.cu`.
fn project(text: &str) -> (TempDir, Kernel) {
    let dir = TempDir::with_prefix("my kernels").unwrap();
    fs::write(dir.path().join("greet.cu"), text).unwrap();
    fs::write(dir.path().join("my value.h"), "#define VALUE 42\n").unwrap();
    let kernel = Kernel::new(dir.path().join("greet.cu")).architectures([90]);
    (dir, kernel)
}

fn bare_machine(root: &TempDir) -> Search {
    Search::new().env_clear().root(root.path())
}

fn wheels() -> Search {
    let wheels = PathBuf::from(env::var_os("GPUCOMM_TEST_WHEELS").expect("GPUCOMM_TEST_WHEELS"));
    Search::new()
        .env_clear()
        .driver(None)
        .env("CUDA_HOME", wheels.join("nvcc/nvidia/cu13"))
        .env(
            "NVSHMEM_HOME",
            wheels.join("nvidia-nvshmem-cu13-3.4.5/nvidia/nvshmem"),
        )
}

#[test]
fn missing_tools_stop_the_build_unless_the_kernel_is_optional() {
    let (dir, kernel) = project(CALLS_NVSHMEM);
    let error = kernel.build(&bare_machine(&dir), dir.path()).unwrap_err();
    assert!(format!("{error:#}").contains("Looked in"), "{error:#}");

    let outcome = kernel
        .optional()
        .build(&bare_machine(&dir), dir.path())
        .unwrap();
    assert!(outcome.warnings.contains("greet.cu is left out"));
    assert_eq!(fs::read(dir.path().join("greet.fatbin")).unwrap(), []);
}

#[test]
fn a_setting_that_leads_nowhere_stops_even_an_optional_kernel() {
    let (dir, kernel) = project(CALLS_NVSHMEM);
    let search = bare_machine(&dir).env("NVSHMEM_HOME", "/nowhere");
    let error = kernel.optional().build(&search, dir.path()).unwrap_err();
    assert!(format!("{error:#}").contains("NVSHMEM_HOME"), "{error:#}");
}

#[test]
fn a_missing_file_and_an_empty_list_of_architectures_are_refused() {
    let (dir, kernel) = project(CALLS_NVSHMEM);
    for (kernel, reason) in [
        (Kernel::new("absent.cu"), "absent.cu"),
        (kernel.architectures([]), "no architecture"),
    ] {
        let refusal = kernel.optional().build(&bare_machine(&dir), dir.path());
        assert!(refusal.unwrap_err().to_string().contains(reason));
    }
}

#[test]
fn continued_lines_escaped_spaces_and_quotes_are_read() {
    let rule = "my\\ ring.o : my\\ ring.cu \\\n    /usr/include/a.h \\\n    b.h it's\"#.h\n";
    let files = ["my ring.cu", "/usr/include/a.h", "b.h", "it's\"#.h"];
    assert_eq!(nvcc::prerequisites(rule).unwrap(), files.map(PathBuf::from));
}

#[test]
fn architectures_are_read_as_people_write_them() {
    assert_eq!(
        parse_architectures("80, 9.0;sm_100").unwrap(),
        [80, 90, 100]
    );
    assert!(parse_architectures("hopper").is_err());
    assert!(parse_architectures(",").is_err());
}

#[test]
#[ignore = "needs the nvcc and NVSHMEM wheels"]
fn a_kernel_is_linked_with_nvshmem_and_depends_on_its_includes() {
    let (dir, kernel) = project(CALLS_NVSHMEM);
    let outcome = kernel
        .flag("-DEXTRA=1")
        .build(&wheels(), dir.path())
        .unwrap();
    for file in ["greet.cu", "my value.h"] {
        assert!(outcome.inputs.contains(&dir.path().join(file)), "{file}");
    }
    // Cargo would run the script every time for a file that is not there.
    assert!(outcome.inputs.iter().all(|input| input.exists()));
    let image = fs::read(dir.path().join("greet.fatbin")).unwrap();
    let image = String::from_utf8_lossy(&image);
    assert!(image.contains("greet") && image.contains("nvshmemi_device_lib_version_d"));
}

#[test]
#[ignore = "needs the nvcc and NVSHMEM wheels"]
fn the_errors_of_the_compiler_and_the_linker_are_shown() {
    let unlinkable = "__device__ void absent();\n__global__ void greet() { absent(); }\n";
    for (text, parts) in [
        (
            "__global__ void greet() { misspelt(); }\n",
            ["greet.cu(1)", "misspelt"],
        ),
        (unlinkable, ["cannot link", "absent"]),
    ] {
        let (dir, kernel) = project(text);
        let error = kernel.optional().build(&wheels(), dir.path()).unwrap_err();
        assert!(
            parts.iter().all(|part| error.to_string().contains(part)),
            "{error}"
        );
    }
}
