//! `gpucomm install`, with a stand-in for pip and conda.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::{assert_mentions, gpucomm, json, prints, text};

struct Home(TempDir);

impl Home {
    fn new() -> Self {
        let home = Self(tempfile::Builder::new().prefix("a home").tempdir().unwrap());
        fs::create_dir(home.path("bin")).unwrap();
        for name in ["bin/pip", "bin/conda"] {
            symlink(
                concat!(env!("CARGO_MANIFEST_DIR"), "/tests/installs/installer.sh"),
                home.path(name),
            )
            .unwrap();
        }
        home
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    /// `play` tells the stand-in what to do.
    fn install(&self, arguments: &str, play: &str) -> Command {
        let mut command = gpucomm(&format!("install nccl --cuda 12 {arguments}"));
        let path = format!("{}:/usr/bin:/bin", self.path("bin").display());
        command
            .current_dir(&self.0)
            .env("HOME", self.0.path())
            .env("PATH", path)
            .env("PLAY", play);
        command
    }

    fn found(&self) -> String {
        json(gpucomm("find nccl").env("HOME", self.0.path()), 0)["version"]
            .as_str()
            .unwrap()
            .to_owned()
    }

    fn copies(&self) -> usize {
        let entries = fs::read_dir(self.path(".local/share/gpucomm/.gpucomm")).unwrap();
        entries
            .filter(|entry| entry.as_ref().unwrap().path().is_dir())
            .count()
    }

    fn request(&self) -> String {
        fs::read_to_string(self.path("request")).unwrap()
    }
}

#[test]
fn an_install_is_found_with_no_setting_and_replaces_the_one_before() {
    let unknown = gpucomm_locate::Component::Nccl.supported().end;
    let home = Home::new();
    let output = text(&mut home.install("", "2.20.5"), 0);
    assert_mentions(
        &output,
        &["the installer's progress", "Installed NCCL 2.20.5"],
    );
    assert!(!output.contains("export"), "{output}");
    assert_mentions(
        &home.request(),
        &[
            "pip install",
            &format!("nvidia-nccl-cu12>=2.12,<{unknown:#}"),
        ],
    );
    assert_eq!(home.found(), "2.20.5");
    assert!(
        home.path(".local/share/gpucomm/nccl/lib/libnccl.so")
            .is_file()
    );

    let first = fs::canonicalize(home.path(".local/share/gpucomm/nccl/lib")).unwrap();
    prints(
        &mut home.install("--from conda --version 2.21", "2.21.5"),
        0,
        &["Kept an earlier copy"],
    );
    assert_mentions(
        &home.request(),
        &["conda create", "nccl=2.21.* cuda-version=12.*"],
    );
    assert_eq!((home.found(), home.copies()), ("2.21.5".to_owned(), 2));
    text(&mut home.install("", "2.22.3"), 0);
    assert!(first.join("libnccl.so.2").is_file());
}

#[test]
fn a_failed_install_leaves_the_old_one_working() {
    let home = Home::new();
    text(&mut home.install("", "2.20.5"), 0);
    for (play, message) in [
        ("fail", "pip failed"),
        ("nothing", "has no libnccl.so.2"),
        ("garbage", "does not load"),
        ("crash", "does not load"),
    ] {
        prints(&mut home.install("", play), 1, &[message, "is unchanged"]);
        assert_eq!(
            (home.found(), home.copies()),
            ("2.20.5".to_owned(), 1),
            "{play}"
        );
    }
}

#[test]
fn an_interrupted_install_leaves_the_old_one_working_and_keeps_others_out_meanwhile() {
    let home = Home::new();
    text(&mut home.install("", "2.20.5"), 0);
    for (signal, leftovers) in [(Signal::INT, 0), (Signal::KILL, 1)] {
        let mut install = home
            .install("", "stall")
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let deadline = Instant::now() + Duration::from_secs(60);
        while fs::remove_file(home.path("stalled")).is_err() {
            assert!(Instant::now() < deadline, "the installer did not start");
            std::thread::sleep(Duration::from_millis(10));
        }
        prints(
            &mut home.install("", "2.21.5"),
            1,
            &["another `gpucomm install`"],
        );
        kill_process(Pid::from_child(&install), signal).unwrap();
        assert!(!install.wait().unwrap().success());
        assert_eq!(
            (home.found(), home.copies()),
            ("2.20.5".to_owned(), 1 + leftovers)
        );
    }
    text(&mut home.install("", "2.21.5"), 0);
    assert_eq!((home.found(), home.copies()), ("2.21.5".to_owned(), 2));
}

#[test]
fn another_prefix_comes_with_the_setting_that_finds_it() {
    let home = Home::new();
    let export = format!("export NCCL_HOME='{}'", home.path("libs/nccl").display());
    prints(&mut home.install("--prefix libs", "2.20.5"), 0, &[&export]);
    assert_eq!(
        json(
            gpucomm("find nccl").env("NCCL_HOME", home.path("libs/nccl")),
            0
        )["version"],
        "2.20.5"
    );
}

#[test]
fn a_folder_of_the_users_own_is_never_replaced() {
    let home = Home::new();
    crate::write(&home.path("libs/nccl/mine"), "");
    prints(
        &mut home.install("--prefix libs", "2.20.5"),
        1,
        &["gpucomm did not make"],
    );
    assert!(home.path("libs/nccl/mine").exists());
}

#[test]
fn what_cannot_be_installed_is_explained_before_any_download() {
    let home = Home::new();
    prints(
        &mut home.install("--version 2.14.3", "2.14.3"),
        1,
        &["2.16.2"],
    );
    prints(
        &mut home.install("gdrcopy", ""),
        2,
        &["GDRCopy has no package"],
    );
    prints(
        &mut home.install("nvshmem --version 2.20", ""),
        2,
        &["a single library"],
    );
    prints(
        home.install("", "").env("PATH", "/nowhere"),
        1,
        &["neither pip nor conda"],
    );
    assert!(!home.path("request").exists());
}

#[test]
fn a_prefix_with_a_tilde_makes_no_folder() {
    let home = Home::new();
    let by_option = home.install("--prefix=~/x", "").output().unwrap();
    let by_variable = home
        .install("", "")
        .env("GPUCOMM_PREFIX", "~/x")
        .output()
        .unwrap();
    for output in [by_option, by_variable] {
        assert!(
            String::from_utf8_lossy(&output.stderr).contains("the ~ in ~/x"),
            "{output:?}"
        );
    }
    assert!(!home.path("~").exists());
}
