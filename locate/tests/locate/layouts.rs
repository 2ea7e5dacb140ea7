//! Each way in which the libraries are installed.

use gpucomm_locate::Component::{Gdrcopy, Nccl, Nvshmem};
use gpucomm_locate::Origin;

use crate::tree::{Outcome, SITE, Tree, assert_mentions, v};

#[test]
fn wheels_are_found_in_every_kind_of_site() {
    for (site, variable, value, origin) in [
        (
            format!("/my env/{SITE}"),
            "VIRTUAL_ENV",
            "/my env/",
            Origin::VirtualEnv,
        ),
        (
            "/env/lib64/python3.9/site-packages".into(),
            "VIRTUAL_ENV",
            "/env",
            Origin::VirtualEnv,
        ),
        (
            format!("/conda/{SITE}"),
            "CONDA_PREFIX",
            "/conda",
            Origin::Conda,
        ),
        (
            "/target".into(),
            "PYTHONPATH",
            ":/none:/target",
            Origin::Path("PYTHONPATH"),
        ),
        (
            format!("/home/u/.local/{SITE}"),
            "HOME",
            "/home/u",
            Origin::UserSite,
        ),
        (
            format!("/base/{SITE}"),
            "PYTHONUSERBASE",
            "/base",
            Origin::UserSite,
        ),
        (
            "/usr/local/lib/python3.10/dist-packages".into(),
            "HOME",
            "",
            Origin::SystemSite,
        ),
        (
            "/usr/lib/python3/dist-packages".into(),
            "HOME",
            "",
            Origin::SystemSite,
        ),
    ] {
        for (component, version) in [(Nccl, "2.20.5"), (Nvshmem, "3.4.5"), (Nvshmem, "3.9.1")] {
            let tree = Tree::new();
            let install = tree
                .wheel(component, &site, version, "12.4")
                .search()
                .env(variable, value)
                .chosen(component);
            tree.assert_in(&install, &format!("{site}/nvidia/{}", component.id()));
            assert_eq!(
                (install.version, install.cuda, &install.origin),
                (Some(v(version)), Some(v("12.4")), &origin)
            );
        }
    }
}

#[test]
fn a_python_on_path_leads_to_its_own_environment_and_not_to_its_base() {
    let tree = Tree::new();
    tree.write("/opt/base/bin/python3", "").wheel(
        Nccl,
        &format!("/opt/base/{SITE}"),
        "2.18.3",
        "12.1",
    );
    tree.link("/opt/venv/bin/python3", "/opt/base/bin/python3")
        .write("/opt/venv/pyvenv.cfg", "");
    tree.wheel(Nccl, &format!("/opt/venv/{SITE}"), "2.28.9", "13.0")
        .link("/usr/local/bin/python3", "../../../opt/venv/bin/python3");
    for path in ["/opt/venv/bin:/usr/bin", "/usr/local/bin"] {
        let report = tree.search().env("PATH", path).find(Nccl);
        assert_eq!(
            (report.chosen.unwrap().version, report.others.len()),
            (Some(v("2.28.9")), 0),
            "{path}"
        );
    }
}

#[test]
fn a_pyenv_shim_leads_to_the_selected_version() {
    let tree = Tree::new();
    tree.write("/pyenv/shims/python3", "")
        .write("/pyenv/version", "3.12\n");
    for (python, release) in [("3.12.4", "2.20.5"), ("3.13.1", "2.28.9")] {
        let site = format!("/pyenv/versions/{python}/{SITE}");
        tree.wheel(Nccl, &site, release, "12.4");
    }
    let search = tree.search().env("PATH", "/pyenv/shims");
    assert_eq!(search.version(Nccl), v("2.20.5"));
    assert_eq!(
        search.env("PYENV_VERSION", "3.13.1").version(Nccl),
        v("2.28.9")
    );
}

#[test]
fn packages_and_builds_from_source_are_found() {
    for (component, version, prefix, lib) in [
        (Nccl, "2.18.3", "/usr", "lib/x86_64-linux-gnu"),
        (Nccl, "2.18.3", "/usr", "lib64"),
        (Nccl, "2.18.3", "/usr/local", "lib"),
        (Nccl, "2.18.3", "/usr/local/nccl", "lib"),
        (Nccl, "2.18.3", "/usr/local/nccl-2.18", "lib"),
        (Nccl, "2.18.3", "/opt/nccl/build", "lib"),
        (Nccl, "2.18.3", "/usr/local/cuda", "lib64"),
        (Nccl, "2.18.3", "/conda", "lib"),
        (Nccl, "2.18.3", "/home/u/.local/share/gpucomm/nccl", "lib"),
        (Nvshmem, "2.8.0", "/opt/nvshmem", "lib64"),
        (Nvshmem, "3.3.9", "/usr", "lib64/nvshmem/12"),
        (Gdrcopy, "2.4", "/usr/local/gdrcopy", "lib"),
    ] {
        let include = match lib {
            "lib64/nvshmem/12" => "include/nvshmem_12",
            _ => "include",
        };
        let [lib, include] = &[lib, include].map(|dir| format!("{prefix}/{dir}"));
        let tree = Tree::new();
        tree.library(component, lib, version, "12.1")
            .headers(component, include, version);
        let install = tree
            .search()
            .env("CONDA_PREFIX", "/conda")
            .env("HOME", "/home/u")
            .chosen(component);
        tree.assert_at(&install, lib, include);
        assert_eq!(install.version, Some(v(version)), "{lib}");
    }
}

fn debian_nvshmem() -> Tree {
    let tree = Tree::new();
    for major in [12, 13] {
        tree.write(
            &format!("/usr/lib/x86_64-linux-gnu/nvshmem/{major}/libnvshmem_host.so.3"),
            "",
        );
        tree.headers(Nvshmem, &format!("/usr/include/nvshmem_{major}"), "3.4.5");
    }
    tree.link(
        "/etc/alternatives/nvshmem",
        "/usr/lib/x86_64-linux-gnu/nvshmem/13/libnvshmem_host.so.3",
    );
    tree.link(
        "/usr/lib/x86_64-linux-gnu/libnvshmem_host.so.3",
        "/etc/alternatives/nvshmem",
    );
    tree
}

#[test]
fn the_wanted_cuda_picks_among_debian_builds_with_the_reason() {
    let tree = debian_nvshmem();
    for search in [tree.search(), tree.search().env("NVSHMEM_HOME", "/usr")] {
        let report = search.cuda(12).find(Nvshmem);
        let install = report.chosen.unwrap();
        tree.assert_at(
            &install,
            "/usr/lib/x86_64-linux-gnu/nvshmem/12",
            "/usr/include/nvshmem_12",
        );
        assert_mentions(install.reason, &["CUDA 12", "wanted"]);
        let [other] = &report.others[..] else {
            panic!("{:?}", report.others)
        };
        assert_mentions(&other.reason, &["built for CUDA 13", "CUDA 12 is wanted"]);
    }
}

#[test]
fn otherwise_the_toolkit_or_the_driver_picks_among_them() {
    let major = |tree: &Tree| tree.search().chosen(Nvshmem).cuda.unwrap().major;
    assert_eq!(major(&debian_nvshmem()), 13);
    assert_eq!(
        major(debian_nvshmem().toolkit("/usr/local/cuda", 12040)),
        12
    );
    assert_eq!(
        major(debian_nvshmem().write("/sys/module/nvidia/version", "570.86.10\n")),
        12
    );
}

#[test]
fn the_hpc_sdk_gives_its_newest_release_unless_a_module_names_one() {
    let tree = Tree::new();
    let sdk = "/opt/nvidia/hpc_sdk/Linux_x86_64";
    for (dir, release, cuda) in [
        ("24.9/comm_libs/nccl", "2.18.5", "12.6"),
        ("24.11/comm_libs/11.8/nccl", "2.19.3", "11.8"),
        ("24.11/comm_libs/12.6/nccl", "2.20.5", "12.6"),
    ] {
        tree.prefix(Nccl, &format!("{sdk}/{dir}"), release, cuda);
    }
    tree.link(&format!("{sdk}/2024"), "24.9");
    assert_eq!(tree.search().version(Nccl), v("2.20.5"));
    assert_eq!(tree.search().cuda(11).version(Nccl), v("2.19.3"));
    let with_module = tree.search().env("NVHPC_ROOT", format!("{sdk}/24.9"));
    assert_eq!(with_module.version(Nccl), v("2.18.5"));
    assert_eq!(tree.search().find(Nccl).others.len(), 2);
}

#[test]
fn a_copy_that_another_tool_names_is_used_or_listed_with_the_variable_to_set() {
    let tree = Tree::new();
    tree.prefix(Nccl, "/site/x", "2.21.5", "12.4");
    for (name, value) in [
        ("EBROOTNCCL", "/site/x"),
        ("NCCL_DIR", "/site/x/lib/cmake/nccl"),
    ] {
        tree.assert_in(&tree.search().env(name, value).chosen(Nccl), "/site/x");
    }
    tree.prefix(Nccl, "/usr", "2.20.5", "12.4");
    let others = tree.search().env("NCCL_ROOT", "/site/x").find(Nccl).others;
    assert!(others[0].reason.contains("set NCCL_HOME"), "{others:?}");
}

#[test]
#[ignore = "needs pkg-config"]
fn a_pkg_config_file_names_both_folders() {
    let tree = Tree::new();
    tree.library(Nccl, "/odd place/l", "2.21.5", "12.4")
        .headers(Nccl, "/odd place/h", "2.21.5");
    tree.write("/pc/nccl.pc", "Name: nccl\nDescription: -\nVersion: 2\nprefix=${pcfiledir}/../odd\\ place\nlibdir=${prefix}/l\nincludedir=${prefix}/h\n\nLibs: -L${libdir} -lnccl\nCflags: \\\n \"-I/odd place/h\" # ours\n");
    let install = tree.search().env("PKG_CONFIG_PATH", "/pc").chosen(Nccl);
    let real = |path: &std::path::Path| path.canonicalize().unwrap();
    assert_eq!(real(install.lib_dir()), tree.path("/odd place/l"));
    assert_eq!(install.include.unwrap().dir, tree.path("/odd place/h"));
}

#[test]
fn the_loaders_configuration_is_followed() {
    let tree = Tree::new();
    tree.prefix(Nccl, "/site/x", "2.21.5", "12.4")
        .write("/etc/ld.so.conf.d/x.conf", "# ours\n/site/x/lib # here\n");
    tree.assert_in(&tree.search().chosen(Nccl), "/site/x");
}

#[test]
fn a_library_without_its_soname_link_is_found_by_its_full_name() {
    let tree = Tree::new();
    tree.write("/usr/lib/libgdrapi.so.2.3", "")
        .write("/usr/lib/libgdrapi.so.2.5.bak", "");
    let install = tree.search().chosen(Gdrcopy);
    assert_eq!(
        (install.library, install.version),
        (tree.path("/usr/lib/libgdrapi.so.2.3"), Some(v("2.3")))
    );
}

#[test]
fn two_flavours_of_a_wheel_in_one_folder_are_both_listed() {
    let tree = Tree::new();
    tree.wheel(Nccl, "/site", "2.28.9", "13.0")
        .wheel(Nccl, "/site", "2.27.3", "12.9");
    let install = tree.search().env("PYTHONPATH", "/site").chosen(Nccl);
    assert_eq!(
        install.wheels,
        ["nvidia-nccl-cu13 2.28.9", "nvidia-nccl-cu12 2.27.3"]
    );
    assert_eq!(
        (install.version, install.cuda),
        (Some(v("2.27.3")), Some(v("12.9")))
    );
}

#[test]
fn nvshmem_says_how_it_was_configured_and_what_that_lacks() {
    let tree = Tree::new();
    tree.prefix(Nvshmem, "/opt/nvshmem", "3.4.5", "12.8").write(
        "/opt/nvshmem/include/non_abi/nvshmem_build_options.h",
        "#define NVSHMEM_USE_GDRCOPY\n#define NVSHMEM_USE_NCCL\n#define NVSHMEM_MPI_SUPPORT\n\
         #define NVSHMEM_IBRC_SUPPORT\n/* #undef NVSHMEM_PMIX_SUPPORT */\n",
    );
    tree.write("/opt/nvshmem/lib/nvshmem_transport_ibrc.so.3", "")
        .write("/usr/lib64/libnccl.so.2", "");
    let search = tree.search();
    let capabilities = search.capabilities(&search.chosen(Nvshmem)).unwrap();
    let enabled: Vec<_> = capabilities
        .iter()
        .filter(|c| c.enabled)
        .map(|c| (c.name, c.missing.join(" ")))
        .collect();
    let expected = [
        ("GDRCopy", "libgdrapi.so.2"),
        ("NCCL", ""),
        ("MPI bootstrap", "nvshmem_bootstrap_mpi.so"),
        ("ibrc transport", "libibverbs.so.1"),
    ];
    assert_eq!(
        enabled,
        expected.map(|(name, missing)| (name, missing.to_owned()))
    );
}
