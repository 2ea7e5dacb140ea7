//! The build script of a `-sys` crate.

use std::fs;
use std::path::Path;

use anyhow::Result;
use gpucomm_locate::{Component, Error, Install, Origin, Version};

use super::link;
use crate::{DeviceToolchain, cargo};

/// Runs the build script of a `-sys` crate whose checked-in declarations are in `declarations`.
/// With a `shim`, it also links NVSHMEM.
pub fn build(component: Component, declarations: &str, shim: Option<&str>) {
    if let Err(error) = try_build(component, Path::new(declarations), shim.map(Path::new)) {
        format!("{error:#}")
            .lines()
            .for_each(|line| println!("cargo::error={line}"));
    }
}

#[cfg_attr(not(feature = "bindgen"), expect(unused_variables))]
fn try_build(component: Component, declarations: &Path, shim: Option<&Path>) -> Result<()> {
    let minimum = cargo::minimum_version();
    if cargo::is_docs_rs() {
        // Only so that the code of the `link` feature compiles.
        println!("cargo::rustc-env=NVSHMEM_SYS_LINKED_VERSION=0");
        return write_loader(component, minimum, None, false).and(write_installed(None));
    }
    let search = cargo::search(component).at_least(minimum);
    search.toolkits()?;
    let report = search.find(component);
    let install = match report.chosen {
        Ok(install) => Some(install),
        Err(Error::NotFound { .. }) if shim.is_none() => None,
        Err(error) => return Err(error.into()),
    };
    if let Some(install) = &install {
        cargo::watch_file(&install.library);
        println!("cargo::metadata=lib_dir={}", install.lib_dir().display());
        install
            .version
            .inspect(|version| println!("cargo::metadata=version={version}"));
        install.problems().for_each(cargo::warn);
        if let Some((headers, binary)) = install.header_mismatch().zip(install.version) {
            let library = install.library.display();
            cargo::warn(format!(
                "the headers are from {component} {headers}, but {library} is {binary}; the library counts"
            ));
        }
    }
    if let Some(shim) = shim {
        link::link(&DeviceToolchain::find_with(&search)?, shim)?;
    }
    write_loader(component, minimum, install.as_ref(), shim.is_some())?;

    let Some(include) = report.include else {
        let id = component.id();
        cargo::warn(format!(
            "no {component} headers were found, so the checked-in declarations are used (see `gpucomm find {id}`)"
        ));
        return write_installed(None);
    };
    cargo::watch_file(&include.version_file);
    println!("cargo::metadata=include={}", include.dir.display());
    #[cfg(feature = "bindgen")]
    if let Some(source) = super::generate(&search, component, &include, declarations)? {
        return write_installed(Some((include.version, source)));
    }
    write_installed(None)
}

fn write_loader(
    component: Component,
    minimum: Option<Version>,
    install: Option<&Install>,
    linked: bool,
) -> Result<()> {
    use Origin::{HpcSdk, PkgConfig, Python, System, SystemSite, Toolkit, UserSite};

    let minimum = expression(minimum);
    let library = install.and_then(|install| install.library.to_str());
    let is_fallback = matches!(
        install.map(|install| &install.origin),
        Some(Python | UserSite | SystemSite | PkgConfig | Toolkit | System | HpcSdk)
    );
    let source = format!(
        "gpucomm_locate::Loader {{
            component: gpucomm_locate::Component::{component:?},
            minimum: {minimum},
            built_with: Option::<&str>::map({library:?}, Into::into),
            prefers_gpucomm_install: {is_fallback},
            linked: {linked},
        }}"
    );
    Ok(fs::write(cargo::out_dir()?.join("loader.rs"), source)?)
}

fn write_installed(generated: Option<(Version, String)>) -> Result<()> {
    let (version, declarations) = generated.unzip();
    let source = format!(
        "/// The release of the headers that this module was generated from, if there were any.
        pub const VERSION: Option<gpucomm_locate::Version> = {version};

        {declarations}",
        version = expression(version),
        declarations = declarations
            .as_deref()
            .unwrap_or("gpucomm_locate::function_table! {}"),
    );
    Ok(fs::write(cargo::out_dir()?.join("installed.rs"), source)?)
}

fn expression(version: Option<Version>) -> String {
    let Some(version) = version else {
        return "None".to_owned();
    };
    let numbers = version.to_string().replace('.', ", ");
    format!("Some(gpucomm_locate::Version::new({numbers}))")
}
