use std::env;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use tempfile::TempDir;

use super::*;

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

fn wheel(name: &str) -> PathBuf {
    Path::new(&env::var_os("GPUCOMM_TEST_WHEELS").expect("GPUCOMM_TEST_WHEELS")).join(name)
}

fn wheels() -> Search {
    let wheels = wheel("");
    Search::new()
        .env_clear()
        .driver(None)
        .env("NCCL_HOME", wheels.join("nvidia-nccl-cu13-2.28.9"))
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
    assert!(outcome.warnings.contains("greet is left out"));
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
fn missing_files_and_bad_names_and_architectures_are_refused() {
    let (dir, kernel) = project(CALLS_NVSHMEM);
    for (kernel, reason) in [
        (Kernel::new("absent.cu"), "absent.cu"),
        (kernel.clone().file("other.cu"), "other.cu"),
        (kernel.clone().name("a/b"), "cannot name a file"),
        (
            kernel.clone().architectures(["hopper"]),
            "no architecture such as",
        ),
        (kernel.architectures([0; 0]), "no architecture is given"),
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

fn contains(image: &[u8], part: &[u8]) -> bool {
    image.windows(part.len()).any(|window| window == part)
}

#[test]
#[ignore = "needs the nvcc, NCCL and NVSHMEM wheels"]
fn code_is_built_for_either_library_both_or_neither() {
    const EITHER: &str = r#"
#if NCCL
#include <nccl_device.h>
__global__ void greet_nccl(ncclDevComm comm, int *out) { *out = ncclTeamLsa(comm).rank; }
#endif
#if NVSHMEM
#include <nvshmem.h>
__global__ void greet_nvshmem(int *out) { *out = nvshmem_my_pe(); }
#endif
__global__ void greet() {}
"#;
    for (nccl, nvshmem) in [(false, false), (true, false), (false, true), (true, true)] {
        let (dir, kernel) = project(EITHER);
        let kernel = kernel.nccl(nccl).define("NCCL", u8::from(nccl));
        let kernel = kernel.nvshmem(nvshmem).define("NVSHMEM", u8::from(nvshmem));
        // What is not used need not be there.
        let mut search = wheels();
        for (variable, _) in [("NCCL_HOME", nccl), ("NVSHMEM_HOME", nvshmem)]
            .iter()
            .filter(|it| !it.1)
        {
            search = search.env(variable, "/nowhere");
        }
        assert_eq!(kernel.build(&search, dir.path()).unwrap().warnings, "");
        let image = fs::read(dir.path().join("greet.fatbin")).unwrap();
        assert_eq!(contains(&image, b"gpucomm_nccl_layout_1"), nccl);
        assert_eq!(contains(&image, b"nvshmemi_device_lib_version_d"), nvshmem);
    }
}

#[test]
#[ignore = "needs the nvcc and NCCL wheels"]
fn the_layout_is_that_of_the_headers() {
    let entry = |name: &str, offset: u32, size: u32| {
        let name = format!("{name:\0<40}");
        [name.as_bytes(), &offset.to_le_bytes(), &size.to_le_bytes()].concat()
    };
    for (nccl, release, barriers, rail) in [
        ("nvidia-nccl-cu13-2.28.9", 22809, 24, (0, 0)),
        ("nvidia-nccl-cu12-2.32.7", 23207, 40, (2, 4)),
    ] {
        let (dir, kernel) = project("");
        let search = wheels().env("NCCL_HOME", wheel(nccl));
        kernel
            .nvshmem(false)
            .nccl(true)
            .build(&search, dir.path())
            .unwrap();
        let image = fs::read(dir.path().join("greet.fatbin")).unwrap();
        for entry in [
            entry("release", release, 4),
            entry("requirements.lsaBarrierCount", barriers, 4),
            entry("NCCL_GIN_CONNECTION_RAIL", rail.0, rail.1),
        ] {
            assert!(contains(&image, &entry), "{nccl}: {entry:?}");
        }
    }
    let (dir, kernel) = project("");
    let old = wheels().env("NCCL_HOME", wheel("nvidia-nccl-cu12-2.18.3"));
    let error = kernel.nccl(true).build(&old, dir.path()).unwrap_err();
    assert!(
        format!("{error:#}").contains("has no nccl_device.h"),
        "{error:#}"
    );
}

#[test]
#[ignore = "needs the nvcc wheels"]
fn of_several_files_only_those_that_changed_are_compiled_again() {
    // The instruction needs Hopper's own features.
    let (dir, kernel) = project(
        r#"__device__ int other();
        __global__ void greet(int *out) { asm("wgmma.fence.sync.aligned;"); *out = other(); }"#,
    );
    let (headers, other) = (
        dir.path().join("headers"),
        dir.path().join("headers/greet.cu"),
    );
    fs::create_dir(&headers).unwrap();
    let text = "#include <value.h>\n__device__ int other() { return max(VALUES) + VALUE; }";
    fs::write(&other, text).unwrap();
    fs::write(headers.join("value.h"), "#define VALUE 1").unwrap();
    let kernel = kernel.nvshmem(false).file(other).include(&headers);
    let kernel = kernel
        .architectures(["90a"])
        .name("both")
        .flag("-std=c++20");
    let mut times = [None; 3];
    let mut rebuilt = |kernel: Kernel| {
        assert_eq!(kernel.build(&wheels(), dir.path()).unwrap().warnings, "");
        let files = [
            "both-code/0-greet.fatbin",
            "both-code/1-greet.fatbin",
            "both.fatbin",
        ];
        let now = files.map(|file| dir.path().join(file).metadata().unwrap().modified().ok());
        let before = std::mem::replace(&mut times, now);
        [0, 1, 2].map(|at| before[at] != now[at])
    };
    let first = kernel.clone().define("VALUES", "1,2");
    assert_eq!(rebuilt(first.clone()), [true; 3]);
    assert_eq!(rebuilt(first.clone()), [false; 3]);
    fs::write(headers.join("value.h"), "#define VALUE 2").unwrap();
    assert_eq!(rebuilt(first), [false, true, true]);
    assert_eq!(rebuilt(kernel.define("VALUES", "1,3")), [true; 3]);
}

#[test]
#[ignore = "needs the nvcc and NVSHMEM wheels"]
fn a_wrong_architecture_or_host_compiler_is_named_with_the_remedy() {
    let (dir, kernel) = project("#ifdef __CUDACC__\n__global__ void greet() {}\n#endif");
    let future = dir.path().join("g++");
    let script = "#!/bin/sh\nexec g++ -U__GNUC__ -D__GNUC__=99 \"$@\"\n";
    fs::write(&future, script).unwrap();
    fs::set_permissions(&future, fs::Permissions::from_mode(0o755)).unwrap();
    for (kernel, parts) in [
        (
            kernel.clone().architectures([52]),
            ["architecture 52", "CUDA_HOME"],
        ),
        (
            kernel.clone().architectures([110]),
            ["architecture 110", "NVSHMEM_HOME"],
        ),
        (
            kernel.clone().architectures(["80a"]),
            ["compute_80a", "GPUCOMM_CUDA_ARCHS"],
        ),
        (
            kernel.clone().flag("-ccbin=/nowhere/g++"),
            ["cannot run its host compiler", "/nowhere"],
        ),
        (
            kernel.flag("-ccbin").flag(future),
            ["does not support this release", "-ccbin PATH"],
        ),
    ] {
        let error = kernel.build(&wheels(), dir.path()).unwrap_err().to_string();
        assert!(parts.iter().all(|part| error.contains(part)), "{error}");
    }
}

#[test]
fn an_nvcc_that_does_not_work_is_named_with_the_remedy() {
    let (dir, kernel) = project("");
    fs::create_dir(dir.path().join("bin")).unwrap();
    fs::write(dir.path().join("bin/nvcc"), "").unwrap();
    let search = Search::new().env_clear().env("CUDA_HOME", dir.path());
    let error = kernel
        .nvshmem(false)
        .build(&search, dir.path())
        .unwrap_err();
    assert!(
        error.to_string().contains("bin/nvcc is no working nvcc"),
        "{error}"
    );
}

#[test]
#[ignore = "needs the nvcc and NVSHMEM wheels"]
fn two_static_libraries_link_into_one_program_and_each_makes_itself_known() {
    const LAUNCHER: &str = r#"
#include <nvshmem.h>
static __global__ void greet(int *inbox) { nvshmem_int_p(inbox, 1, 0); }
extern "C" void LAUNCH(int *inbox) { greet<<<1, 1>>>(inbox); }
"#;
    const MAIN: &str = r#"
#include <stdio.h>
void first(int *), second(int *);
void gpucomm_nvshmem_add_library_1(const char *name, int (*init)(void)) {
    printf("%s %d\n", name, init());
}
int main(int count, char **) { if (count > 1) first(0), second(0); }
"#;
    let (dir, kernel) = project(LAUNCHER);
    let (main, program) = (dir.path().join("main.c"), dir.path().join("program"));
    fs::write(&main, MAIN).unwrap();
    let (mut cc, mut shared) = (Command::new("cc"), Vec::new());
    cc.arg(main).arg("-o").arg(&program);
    for name in ["first", "second"] {
        let kernel = kernel.clone().name(name).define("LAUNCH", name);
        for link in kernel.build_library(&wheels(), dir.path()).unwrap().links {
            let (kind, value) = link.rsplit_once('=').unwrap();
            match kind {
                "search=native" => {
                    _ = cc.args(["-L", value, "-Xlinker", "-rpath", "-Xlinker", value])
                }
                _ => shared.push(format!("-l{value}")),
            }
        }
    }
    step::run("link", cc.args(shared)).unwrap();
    // NVSHMEM is not running, which each library must notice.
    let printed = step::run("run", &mut Command::new(program)).unwrap();
    assert_eq!(printed, "first -2\nsecond -2\n");
}
