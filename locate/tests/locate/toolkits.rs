//! CUDA toolkits.

use gpucomm_locate::Component::Nccl;

use crate::tree::{Outcome, SITE, Tree, assert_mentions, v};

#[test]
fn the_target_picks_the_toolkits_folders() {
    let tree = Tree::new();
    for target in ["sbsa-linux", "x86_64-linux"] {
        let dir = format!("/usr/local/cuda/targets/{target}");
        tree.toolkit(&dir, 12080)
            .write(&format!("{dir}/lib/libcudart_static.a"), "")
            .prefix(Nccl, &dir, "2.25.1", "12.8");
    }
    tree.link("/usr/local/cuda/include", "targets/x86_64-linux/include")
        .link("/usr/local/cuda/lib64", "targets/x86_64-linux/lib");
    for (arch, target) in [("x86_64", "x86_64-linux"), ("aarch64", "sbsa-linux")] {
        let search = tree.search().arch(arch);
        let [lib, include] =
            ["lib", "include"].map(|dir| format!("/usr/local/cuda/targets/{target}/{dir}"));
        let toolkit = search.toolkits().unwrap().remove(0);
        assert_eq!(
            (toolkit.lib_dir, toolkit.include_dirs),
            (Some(tree.path(&lib)), vec![tree.path(&include)])
        );
        tree.assert_at(&search.chosen(Nccl), &lib, &include);
    }
}

#[test]
fn the_version_comes_from_whichever_part_is_installed() {
    for (file, text) in [
        ("include/cuda.h", "#define CUDA_VERSION 11080\n"),
        (
            "version.json",
            "{\n \"cuda\" : {\n \"name\" : \"CUDA SDK\",\n \"version\" : \"11.8.20220929\"\n }}",
        ),
        ("version.txt", "CUDA Version 11.8.89\n"),
        ("lib64/libcudart.so.11.8.89", ""),
    ] {
        let toolkits = Tree::new()
            .write(&format!("/cuda/{file}"), text)
            .search()
            .env("CUDA_HOME", "/cuda")
            .toolkits();
        assert_eq!(toolkits.unwrap()[0].version, Some(v("11.8")), "{file}");
    }
}

#[test]
fn wheels_of_cuda_12_and_13_are_toolkits() {
    let tree = Tree::new();
    let nvidia = format!("/env/{SITE}/nvidia");
    tree.toolkit(&format!("{nvidia}/cu13"), 13000)
        .write(&format!("{nvidia}/cu13/include/cccl/x"), "");
    tree.write(
        &format!("{nvidia}/cuda_runtime/include/cuda.h"),
        "#define CUDA_VERSION 12090\n",
    );
    tree.write(&format!("{nvidia}/cuda_cccl/include/x"), "");
    let toolkits = tree.search().env("VIRTUAL_ENV", "/env").toolkits().unwrap();
    let found: Vec<_> = toolkits
        .iter()
        .map(|t| {
            (
                t.version.unwrap().major,
                t.nvcc.is_some(),
                t.include_dirs.len(),
            )
        })
        .collect();
    assert_eq!(found, [(13, true, 2), (12, false, 2)]);
}

#[test]
fn the_compiler_for_the_wanted_cuda_is_preferred_but_cuda_home_decides() {
    let tree = Tree::new();
    tree.toolkit("/usr/local/cuda-12.4", 12040)
        .toolkit("/tools", 13000)
        .link("/bin/nvcc", "/tools/bin/nvcc");
    let search = tree.search().env("PATH", "/bin");
    assert_eq!(search.compiler().unwrap().0, tree.path("/tools/bin/nvcc"));
    assert_eq!(
        search.clone().cuda(12).compiler().unwrap().0,
        tree.path("/usr/local/cuda-12.4/bin/nvcc")
    );
    assert_eq!(
        search
            .cuda(12)
            .env("CUDA_HOME", "/tools")
            .compiler()
            .unwrap()
            .0,
        tree.path("/tools/bin/nvcc")
    );
}

#[test]
fn a_missing_compiler_is_explained() {
    let tree = Tree::new();
    assert_mentions(
        tree.search().compiler().unwrap_err(),
        &["pip install nvidia-cuda-nvcc", "/usr/local/cuda"],
    );
    tree.toolkit("/usr/local/cuda", 12040)
        .write("/runtime/lib/libcudart.so.12", "");
    assert_mentions(
        tree.search()
            .env("CUDA_HOME", "/gone")
            .toolkits()
            .unwrap_err(),
        &["CUDA_HOME", "does not exist"],
    );
    assert_mentions(
        tree.search()
            .env("CUDA_HOME", "/runtime")
            .compiler()
            .unwrap_err(),
        &["CUDA_HOME", "no bin/nvcc"],
    );
}
