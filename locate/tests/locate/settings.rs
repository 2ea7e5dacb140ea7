//! `X_HOME`, `X_LIB_DIR` and `X_INCLUDE_DIR`.

use gpucomm_locate::Component::Nccl;
use gpucomm_locate::{Error, Search};

use crate::tree::{Outcome, Tree, assert_mentions, v};

fn machine() -> Tree {
    let tree = Tree::new();
    tree.prefix(Nccl, "/usr", "2.28.9", "12.9")
        .wheel(Nccl, "/my site", "2.18.3", "12.1");
    tree
}

#[test]
fn home_is_understood_however_it_is_written() {
    let tree = machine();
    tree.link("/link", "my site/nvidia/nccl");
    for home in [
        "/my site/nvidia/nccl",
        "/my site/nvidia/nccl/",
        "/my site//nvidia/./nccl",
        "/my site/nvidia/nccl/lib",
        "/my site",
        "/link",
    ] {
        for search in [
            tree.search().env("NCCL_HOME", home),
            Search::new()
                .env_clear()
                .driver(None)
                .env("NCCL_HOME", tree.path(home)),
        ] {
            let install = search.chosen(Nccl);
            assert_eq!(
                (install.version, install.include.unwrap().version),
                (Some(v("2.18.3")), v("2.18.3")),
                "{home}"
            );
        }
    }
    let relative = Search::new()
        .env_clear()
        .driver(None)
        .working_dir(tree.path("/"))
        .env("NCCL_HOME", "link");
    assert_eq!(relative.version(Nccl), v("2.18.3"));
}

#[test]
fn an_empty_variable_is_not_set() {
    let tree = machine();
    let search = ["NCCL_HOME", "NCCL_LIB_DIR", "NCCL_INCLUDE_DIR"]
        .into_iter()
        .fold(tree.search(), |search, name| search.env(name, ""));
    tree.assert_in(&search.chosen(Nccl), "/usr");
}

#[test]
fn a_setting_that_leads_nowhere_is_an_error_and_no_fallback() {
    let tree = machine();
    tree.write("/empty/file", "");
    for variable in ["NCCL_HOME", "NCCL_LIB_DIR", "NCCL_INCLUDE_DIR"] {
        for (value, problem) in [
            ("/missing", "does not exist"),
            ("/empty", "there is no"),
            ("/empty/file", "not a folder"),
        ] {
            let report = tree.search().env(variable, value).find(Nccl);
            let error = report.chosen.unwrap_err();
            assert!(matches!(error, Error::BadSetting { .. }), "{error}");
            assert_mentions(error, &[variable, value, problem]);
            assert_eq!(report.others.len(), 1);
        }
    }
}

#[test]
fn a_setting_that_does_not_fit_is_an_error_and_no_fallback() {
    let report = machine()
        .search()
        .env("NCCL_HOME", "/my site")
        .at_least(v("2.19"))
        .find(Nccl);
    assert!(matches!(report.chosen, Err(Error::TooOld { .. })));
    assert_eq!(report.others[1].reason, "NCCL_HOME is set");
}

#[test]
fn the_library_and_the_headers_can_each_be_overridden() {
    let tree = machine();
    tree.library(Nccl, "/libs", "2.28.9", "12.9")
        .headers(Nccl, "/headers", "2.27.3");
    let home = tree.search().env("NCCL_HOME", "/my site");
    let chosen = |search: Search| search.chosen(Nccl);
    tree.assert_at(
        &chosen(home.clone().env("NCCL_LIB_DIR", "/libs")),
        "/libs",
        "/usr/include",
    );
    tree.assert_at(
        &chosen(home.env("NCCL_INCLUDE_DIR", "/headers")),
        "/my site/nvidia/nccl/lib",
        "/headers",
    );
}

#[test]
fn named_headers_serve_a_build_on_a_machine_without_the_library() {
    let report = Tree::new()
        .headers(Nccl, "/headers", "2.27.3")
        .search()
        .env("NCCL_INCLUDE_DIR", "/headers")
        .find(Nccl);
    assert!(matches!(report.chosen, Err(Error::NotFound { .. })));
    assert_eq!(report.include.unwrap().version, v("2.27.3"));
}
