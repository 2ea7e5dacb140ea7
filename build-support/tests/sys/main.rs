//! The `-sys` crates, against real releases and against the table of supported releases.

mod declarations;
mod initializers;
mod loading;
mod releases;

use std::env;
use std::path::{Path, PathBuf};

use gpucomm_build::Component;
use gpucomm_build::sys::Headers;
use gpucomm_locate::Version;
use tempfile::TempDir;

/// A file or a folder of the workspace.
fn in_workspace(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// The release in the name of a wheel.
fn release_of(wheel: &str) -> Version {
    wheel.rsplit_once('-').unwrap().1.parse().unwrap()
}

/// A folder of an installed wheel, such as `lib`.
fn wheel_dir(component: Component, wheel: &str, dir: &str) -> PathBuf {
    let wheels = env::var("GPUCOMM_TEST_WHEELS").expect("GPUCOMM_TEST_WHEELS is not set");
    format!("{wheels}/{wheel}/nvidia/{}/{dir}", component.id()).into()
}

/// The headers of an installed wheel, which can be read as long as the scratch folder lives.
fn wheel_headers(component: Component, wheel: &str) -> (Headers, TempDir) {
    let (include, scratch) = (
        wheel_dir(component, wheel, "include"),
        TempDir::new().unwrap(),
    );
    (
        Headers::new(component, &include, scratch.path()).unwrap(),
        scratch,
    )
}

/// The host's C compiler, outside a build script.
fn compiler() -> cc::Build {
    let host = format!("{}-unknown-linux-gnu", env::consts::ARCH);
    let mut build = cc::Build::new();
    build.host(&host).target(&host).opt_level(0);
    build.cargo_metadata(false).cargo_warnings(false);
    build
}
