//! Opening a library. Each case runs in a process of its own, with stand-ins built by `cc`.

use std::ffi::{CStr, c_char};
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::process::Command;
use std::{env, mem, thread};

use gpucomm_locate::Component::{Nccl, Nvshmem};
use gpucomm_locate::{ALLOW_INCOMPATIBLE, Loader, Search};

use crate::tree::{Outcome, SITE, Tree, assert_mentions, v};

/// Loads NCCL as a program does, and says what came of it.
fn play_program() {
    let loader = Loader {
        minimum: env::var("AT_LEAST").ok().map(|version| v(&version)),
        built_with: env::var_os("BUILT_WITH").map(Into::into),
        prefers_gpucomm_install: env::var_os("PREFER_INSTALLED").is_some(),
        ..Loader::new(Nccl)
    };
    match loader.load() {
        Ok(nccl) => {
            let function = nccl.function("ncclCommRegister", v("2.19"));
            let function = function.map_err(|error| error.to_string());
            println!("using {}; {function:?}", nccl.version());
            if let Some(origin) = nccl.symbol(c"origin") {
                // SAFETY: a test's stand-in defines it with this type, and returns a C string.
                let origin = unsafe {
                    let origin: extern "C" fn() -> *const c_char = mem::transmute(origin);
                    CStr::from_ptr(origin())
                };
                println!("plugins beside {origin:?}");
            }
        }
        Err(error) => println!("refused: {error}"),
    }
}

/// An empty tree for a test that calls [`load`]. That starts the test again, and in the new process
/// this plays the program and exits.
fn tree_or_program() -> Tree {
    if env::var_os("PLAY_PROGRAM").is_some() {
        play_program();
        std::process::exit(0);
    }
    Tree::new()
}

/// What the program says. A value that begins with `/` is a path in the tree.
fn load(tree: &Tree, variables: &[(&str, &str)]) -> String {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap()]);
    command.args(["--nocapture", "--include-ignored"]);
    command.env_clear().env("PLAY_PROGRAM", "1");
    command.current_dir(tree.path("/"));
    for &(name, value) in variables {
        if value.starts_with('/') {
            command.env(name, tree.path(value));
        } else {
            command.env(name, value);
        }
    }
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn compile(tree: &Tree, file: &str, source: &str, flags: &[&str]) {
    tree.write("/source.c", source);
    let soname = format!("-Wl,-soname,{}", file.rsplit('/').next().unwrap());
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", &soname, "-o"])
        .arg(tree.creatable(file))
        .arg(tree.path("/source.c"))
        .args(flags);
    assert!(cc.status().unwrap().success());
}

fn nccl(tree: &Tree, dir: &str, version: &str, cuda: &str) {
    let code = v(version).major * 10000 + v(version).minor * 100 + v(version).patch;
    let source = format!(
        "const char banner[] = \"NCCL version {version}+cuda{cuda}\";
         int ncclGetVersion(int *version) {{ *version = {code}; return 0; }}
         int ncclCommRegister(void) {{ return 0; }}"
    );
    compile(tree, &format!("{dir}/libnccl.so.2"), &source, &[]);
}

/// Puts a driver in `/driver`, whose current device has the compute capability `gpu`.0.
fn driver(tree: &Tree, cuda_code: u32, gpu: u32) {
    let source = format!(
        "int cuDriverGetVersion(int *version) {{ *version = {cuda_code}; return 0; }}
         int cuCtxGetDevice(int *device) {{ *device = 0; return 0; }}
         int cuDeviceGetAttribute(int *value, int which, int device) {{ *value = which == 75 ? {gpu} : 0; return 0; }}"
    );
    compile(tree, "/driver/libcuda.so.1", &source, &[]);
}

fn wheel_dir() -> String {
    format!("/env/{SITE}/nvidia/nccl/lib")
}

#[test]
fn a_wheel_in_the_active_environment_is_loaded_and_left_as_it_was() {
    let tree = tree_or_program();
    nccl(&tree, &wheel_dir(), "2.20.5", "11.8");
    let listing = || {
        Command::new("ls")
            .args(["-lR", "--full-time"])
            .arg(tree.path("/env"))
            .output()
            .unwrap()
            .stdout
    };
    let before = listing();
    assert_mentions(
        load(&tree, &[("VIRTUAL_ENV", "/env")]),
        &["using 2.20.5; Ok("],
    );
    assert_eq!(listing(), before);
}

#[test]
fn a_call_that_the_winner_lacks_names_both_versions_and_the_path() {
    let tree = tree_or_program();
    nccl(&tree, "/old", "2.16.2", "11.8");
    nccl(&tree, &wheel_dir(), "2.20.5", "11.8");
    let both = [
        ("LD_LIBRARY_PATH", "/old"),
        ("VIRTUAL_ENV", "/env"),
        ("AT_LEAST", "2.19"),
    ];
    let message = format!(
        "ncclCommRegister needs NCCL 2.19, loaded 2.16.2 from {}",
        tree.path("/old/libnccl.so.2").display()
    );
    assert_mentions(load(&tree, &both[..2]), &[&message]);
    assert_mentions(load(&tree, &both), &["using 2.20.5"]);
}

#[test]
fn the_order_is_setting_then_process_then_library_path_then_build_then_discovery() {
    let tree = tree_or_program();
    let wheel = wheel_dir();
    let sources = [
        ("NCCL_LIB_DIR", "/a", "/a", "2.21.1"),
        ("NCCL_HOME", "/b", "/b/lib", "2.21.2"),
        ("LD_PRELOAD", "c/libnccl.so.2", "/c", "2.21.3"),
        ("LD_LIBRARY_PATH", "/d", "/d", "2.21.4"),
        ("BUILT_WITH", "/e/libnccl.so.2", "/e", "2.21.5"),
        ("VIRTUAL_ENV", "/env", &wheel, "2.21.6"),
    ];
    sources
        .iter()
        .for_each(|(_, _, dir, version)| nccl(&tree, dir, version, "11.8"));
    for first in 0..sources.len() {
        let variables: Vec<_> = sources[first..]
            .iter()
            .map(|&(name, value, ..)| (name, value))
            .collect();
        assert_mentions(
            load(&tree, &variables),
            &[&format!("using {}", sources[first].3)],
        );
    }
    assert_mentions(
        load(
            &tree,
            &[
                ("BUILT_WITH", "/gone/libnccl.so.2"),
                ("VIRTUAL_ENV", "/env"),
            ],
        ),
        &["using 2.21.6"],
    );
}

#[test]
fn the_builds_copy_is_passed_over_where_another_user_could_have_put_it() {
    let tree = tree_or_program();
    nccl(&tree, "/open/lib", "2.21.5", "11.8");
    nccl(&tree, &wheel_dir(), "2.20.5", "11.8");
    symlink(tree.path("/open/lib"), tree.path("/link")).unwrap();
    let variables = [
        ("BUILT_WITH", "/link/libnccl.so.2"),
        ("VIRTUAL_ENV", "/env"),
    ];
    for (part, mode, chosen) in [
        ("/open", 0o777, "2.20.5"),
        ("/open", 0o1777, "2.21.5"),
        ("/open/lib/libnccl.so.2", 0o757, "2.20.5"),
    ] {
        fs::set_permissions(tree.path(part), Permissions::from_mode(mode)).unwrap();
        assert_mentions(load(&tree, &variables), &["using", chosen]);
    }
    assert_mentions(
        load(&tree, &[("NCCL_LIB_DIR", "/link"), variables[0]]),
        &["using 2.21.5"],
    );
}

#[test]
#[ignore = "it needs root, to give a folder away"]
fn as_root_a_copy_in_another_users_folder_is_refused_with_the_remedy() {
    let tree = tree_or_program();
    nccl(&tree, "/theirs/lib", "2.21.5", "11.8");
    chown(tree.path("/theirs"), Some(4321), None).unwrap();
    let cause = format!("can change {}.", tree.path("/theirs").display());
    let said = load(&tree, &[("BUILT_WITH", "/theirs/lib/libnccl.so.2")]);
    assert!(!said.contains("using 2.21.5"), "{said}");
    // The machine may have a copy of its own.
    if !said.contains("using") {
        assert_mentions(said, &[&cause, "NCCL_LIB_DIR"]);
    }
}

#[test]
fn a_later_install_takes_over_from_a_copy_that_the_build_fell_back_on() {
    let tree = tree_or_program();
    nccl(&tree, "/usr/lib", "2.16.2", "11.8");
    nccl(&tree, "/prefix/nccl/lib", "2.21.5", "11.8");
    let variables = [
        ("BUILT_WITH", "/usr/lib/libnccl.so.2"),
        ("GPUCOMM_PREFIX", "/prefix"),
        ("PREFER_INSTALLED", "1"),
    ];
    assert_mentions(load(&tree, &variables), &["using 2.21.5"]);
    assert_mentions(load(&tree, &variables[..2]), &["using 2.16.2"]);
}

#[test]
fn a_library_keeps_its_own_folder_for_plugins_whatever_becomes_of_a_link() {
    let tree = tree_or_program();
    let source = "#define _GNU_SOURCE
         #include <dlfcn.h>
         int ncclGetVersion(int *version) { *version = 22105; return 0; }
         const char *origin(void) { Dl_info it; dladdr(origin, &it); return it.dli_fname; }";
    compile(&tree, "/first/lib/libnccl.so.2", source, &[]);
    symlink("first", tree.path("/current")).unwrap();
    assert_mentions(
        load(&tree, &[("NCCL_HOME", "/current")]),
        &["plugins beside", "/first/lib/libnccl.so.2"],
    );
}

#[test]
fn a_damaged_copy_gives_way_unless_a_setting_names_it() {
    let tree = tree_or_program();
    nccl(&tree, &wheel_dir(), "2.20.5", "11.8");
    tree.write("/bad/libnccl.so.2", "cut short");
    assert_mentions(
        load(
            &tree,
            &[("LD_LIBRARY_PATH", "/bad"), ("VIRTUAL_ENV", "/env")],
        ),
        &["using 2.20.5"],
    );
    assert_mentions(
        load(&tree, &[("NCCL_LIB_DIR", "/bad"), ("VIRTUAL_ENV", "/env")]),
        &["refused", "cannot be loaded", "too short"],
    );
    assert_mentions(
        load(&tree, &[("NCCL_HOME", "/gone"), ("VIRTUAL_ENV", "/env")]),
        &["refused", "NCCL_HOME", "does not exist"],
    );
}

#[test]
fn the_reported_version_counts_for_more_than_the_files() {
    let tree = tree_or_program();
    let report = |code: u32| {
        let source = format!("int ncclGetVersion(int *version) {{ *version = {code}; return 0; }}");
        compile(&tree, "/x/lib/libnccl.so.2", &source, &[]);
    };
    report(21403);
    tree.headers(Nccl, "/x/include", "2.27.3");
    assert_mentions(load(&tree, &[("NCCL_HOME", "/x")]), &["using 2.14.3"]);
    assert_mentions(
        load(&tree, &[("NCCL_HOME", "/x"), ("AT_LEAST", "2.19")]),
        &["refused", "found 2.14.3"],
    );

    report(2804);
    let supported = format!("Use NCCL 2.12 to {:#}", Nccl.releases().newest());
    assert_mentions(
        load(&tree, &[("NCCL_HOME", "/x")]),
        &["refused", "NCCL 2.8.4", &supported],
    );
}

#[test]
fn a_build_that_the_driver_or_the_gpu_cannot_run_is_not_loaded() {
    let tree = tree_or_program();
    nccl(&tree, "/x", "2.28.9", "13.0");
    let variables = [
        ("NCCL_LIB_DIR", "/x"),
        ("LD_LIBRARY_PATH", "/driver"),
        (ALLOW_INCOMPATIBLE, "1"),
    ];
    driver(&tree, 12080, 9);
    assert_mentions(
        load(&tree, &variables[..2]),
        &["refused", "CUDA 13.0", "CUDA 12.8", "nvidia-nccl-cu12"],
    );
    assert_mentions(load(&tree, &variables), &["using 2.28.9"]);
    driver(&tree, 13000, 7);
    assert_mentions(load(&tree, &variables[..2]), &["refused", "Volta"]);
    driver(&tree, 13000, 9);
    assert_mentions(load(&tree, &variables[..2]), &["using 2.28.9"]);
}

#[test]
fn a_plugin_that_links_a_missing_library_is_reported() {
    let tree = Tree::new();
    compile(
        &tree,
        "/mpi/libsome_mpi.so.40",
        "int init(void) { return 0; }",
        &[],
    );
    let mpi = tree.path("/mpi/libsome_mpi.so.40");
    compile(
        &tree,
        "/n/lib/nvshmem_bootstrap_mpi.so.3",
        "int init(void); int f(void) { return init(); }",
        &[mpi.to_str().unwrap()],
    );
    tree.prefix(Nvshmem, "/n", "3.4.5", "12.8").write(
        "/n/include/non_abi/nvshmem_build_options.h",
        "#define NVSHMEM_MPI_SUPPORT\n",
    );
    let missing = |search: Search| {
        let capabilities = search.capabilities(&search.chosen(Nvshmem)).unwrap();
        capabilities
            .into_iter()
            .flat_map(|capability| capability.missing)
            .collect::<Vec<_>>()
    };
    let search = Search::new()
        .env_clear()
        .driver(None)
        .env("NVSHMEM_HOME", tree.path("/n"));
    assert_eq!(missing(search.clone()), ["libsome_mpi.so.40"]);
    assert_eq!(
        missing(search.env("LD_LIBRARY_PATH", tree.path("/mpi"))),
        [""; 0]
    );
}
