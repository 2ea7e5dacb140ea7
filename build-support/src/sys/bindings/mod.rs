//! Runs bindgen on the installed headers, and holds the checked-in declarations against them.

mod abi;
mod declarations;
mod headers;

use std::path::Path;

use anyhow::{Result, bail};
use gpucomm_locate::{ALLOW_INCOMPATIBLE, Component, Include, Search, Version};

pub use self::abi::Abi;
pub use self::declarations::Declarations;
pub use self::headers::{Headers, Layouts};
use crate::cargo;

/// Runs bindgen on the installed headers, and holds the checked-in declarations against the result.
pub(super) fn generate(
    search: &Search,
    component: Component,
    include: &Include,
    checked_in: &Path,
) -> Result<Option<String>> {
    cargo::watch_variable("LIBCLANG_PATH");
    let headers = Headers::new(component, &include.dir, &cargo::out_dir()?.join("include"))?;
    let declarations = match Declarations::generate(&headers) {
        Ok(declarations) => declarations,
        Err(error) => {
            let reason = format!("{error:#}");
            let reason = reason.lines().next().unwrap_or_default();
            cargo::warn(format!(
                "{reason}, so the checked-in declarations of {component} are used"
            ));
            return Ok(None);
        }
    };
    cargo::watch_file(checked_in);
    let ours = Abi::of(&Declarations::read(checked_in)?);
    let installed = Abi::of(&declarations);

    let mut conflicts = ours.conflicts(&installed);
    match headers.check_layouts(&installed, &cc::Build::new())? {
        Layouts::Confirmed => {}
        Layouts::Differ(differences) => conflicts.extend(differences),
        Layouts::Unchecked(reason) => cargo::warn(format!(
            "the C compiler could not confirm the layouts of {component}: {reason}"
        )),
    }
    if !conflicts.is_empty() {
        let (version, dir) = (include.version, include.dir.display());
        let message = format!(
            "the headers of {component} {version} in {dir} differ from this crate's declarations:\n  {}",
            conflicts.join("\n  ")
        );
        if is_binding(component, version) && !search.allows_incompatible() {
            bail!(
                "{message}\nUse a release of {component} that this crate supports, or a newer gpucomm. To try it all the same, set {ALLOW_INCOMPATIBLE}=1."
            );
        }
        cargo::warn(message);
    }
    let newer = declarations.table(|name| (!ours.has_function(name)).then_some(include.version));
    Ok(Some(declarations.types() + &newer))
}

/// Whether a difference stops the build. NVSHMEM 2's init attributes differ, and the shim fills them in.
fn is_binding(component: Component, version: Version) -> bool {
    !(component == Component::Nvshmem && version.major < 3)
}
