//! Every copy of NCCL, NVSHMEM and GDRCopy, and the one that wins.

use super::check::{Finding, Section, Status, Use, list};
use super::facts::Facts;
use super::inventory::{Copies, Copy, Part, PathEntry};
use crate::machine::{LoadedLibrary, Reading, Unread};
use crate::terminal::{count, quoted};

pub(super) fn check(facts: &Facts, section: &mut Section) {
    let inventory = &facts.inventory;
    let mut nccl = copies("NCCL", &inventory.nccl, &facts.nccl);
    let mut nvshmem = copies("NVSHMEM", &inventory.nvshmem, &facts.nvshmem);
    // Either library is enough for a job, so the lack of one rules nothing out.
    if inventory.nccl.chosen.is_ok() || inventory.nvshmem.chosen.is_ok() {
        for finding in nccl.iter_mut().chain(&mut nvshmem) {
            finding.blocks = finding.status == Status::Fail;
        }
    }
    section.check("nccl", Use::JOBS, nccl);
    section.check("nvshmem", Use::JOBS, nvshmem);
    if let Ok(copy) = &inventory.nvshmem.chosen {
        section.check("nvshmem-build", &[Use::Rdma], build(facts, copy));
    }
    section.check("wheels", Use::JOBS, wheels(facts));
    section.check("compatibility", Use::JOBS, compatibility(facts));
    section.check("ld-library-path", Use::ALL, library_path(facts));
}

pub(super) fn copies(name: &str, copies: &Copies, loaded: &Reading<LoadedLibrary>) -> Vec<Finding> {
    let (id, variable) = (name.to_lowercase(), name.to_uppercase());
    let reinstall = match name {
        "GDRCopy" => "reinstall GDRCopy, or set GDRCOPY_HOME to another copy".to_owned(),
        _ => format!("gpucomm install {id}    (or set {variable}_HOME to another copy)"),
    };
    let mut findings = vec![match (&copies.chosen, loaded) {
        (Ok(copy), Ok(LoadedLibrary { version, path })) if *path == copy.path => {
            let fate = format!("loads, from {}", copy.origin);
            Finding::pass(describe(copy, Some(version), &fate))
        }
        (Ok(copy), Ok(LoadedLibrary { version, path })) => {
            let fate = format!("would be built against, but {version} at {path} is loaded");
            let fix = format!("set {variable}_HOME to the one that you mean");
            Finding::warn(describe(copy, None, &fate), fix)
        }
        (Err(Unread::Absent(_)), Ok(LoadedLibrary { version, path })) => {
            Finding::pass(format!("{version} loads\n  {path}"))
        }
        (Ok(copy @ Copy { origin, .. }), Err(Unread::NotSaved)) => {
            let fate = format!("wins, from {origin}; a saved tree cannot show that it loads");
            Finding::unknown(describe(copy, None, &fate))
        }
        (Ok(copy), Err(reason)) => {
            let fate = format!("does not load: {reason}");
            Finding::fail(describe(copy, None, &fate), reinstall)
        }
        (Err(Unread::Absent(remedy)), Err(_)) => {
            Finding::lacks(format!("{name} is not installed"), remedy)
        }
        (Err(reason), _) => Finding::fail(reason.to_string(), reinstall),
    }];
    if let Ok(copy) = &copies.chosen
        && let Some(headers) = &copy.other_headers
    {
        let binary = copy.version.as_deref().unwrap_or("another release");
        findings.push(Finding::warn(
            format!("the headers say {headers} and the binary {binary}; the binary counts"),
            format!("install the headers of {binary}, or set {variable}_INCLUDE_DIR to them"),
        ));
    }
    for copy in &copies.others {
        let fate = format!("is not used: {}", copy.reason);
        findings.push(Finding::pass(describe(copy, None, &fate)));
    }
    findings
}

/// What the loaded library says of its version beats what its files say.
fn describe(copy: &Copy, loaded: Option<&str>, fate: &str) -> String {
    let version = loaded.or(copy.version.as_deref());
    let version = version.unwrap_or("an unknown release");
    match copy.cuda_major {
        Some(major) => format!("{version} for CUDA {major} {fate}\n  {}", copy.path),
        None => format!("{version} {fate}\n  {}", copy.path),
    }
}

/// Wheels are built with everything, so a missing library matters only for a part that is in use.
fn build(facts: &Facts, copy: &Copy) -> Vec<Finding> {
    let Some(parts) = &copy.parts else {
        return vec![Finding::unknown("no header says how it was configured")];
    };
    let mut findings = Vec::new();
    let mut report = |label, wanted: fn(&&Part) -> bool| {
        let names = list(parts.iter().filter(wanted).map(|part| &part.name));
        findings.extend(names.map(|names| Finding::pass(format!("{label}: {names}"))));
    };
    report("ready", |part| part.enabled && part.missing.is_empty());
    report("built in, but not on the loader's path", |part| {
        part.enabled && !part.missing.is_empty()
    });
    report("built without", |part| !part.enabled);

    let get = |name| facts.settings.get(name);
    let in_use = [
        get("NVSHMEM_REMOTE_TRANSPORT").or((!facts.hardware.nics.is_empty()).then_some("ibrc")),
        get("NVSHMEM_BOOTSTRAP"),
        get("NVSHMEM_BOOTSTRAP_PMI"),
    ];
    let is_in_use = |part: &&Part| {
        let name = part.name.trim_start_matches("Open");
        let word = name.split(' ').next().unwrap_or_default();
        let mut chosen = in_use.iter().flatten();
        chosen.any(|chosen| chosen.eq_ignore_ascii_case(word))
    };
    for part in parts.iter().filter(is_in_use) {
        if !part.enabled {
            findings.push(Finding::warn(
                format!("the {} is chosen but was not built", part.name),
                "gpucomm install nvshmem",
            ));
        } else if let Some(missing) = list(&part.missing) {
            findings.push(Finding::warn(
                format!("the {} is chosen but lacks {missing}", part.name),
                format!("install {missing}, or add its folder to LD_LIBRARY_PATH"),
            ));
        }
    }
    findings
}

/// `nvidia-nccl-cu12` and `nvidia-nccl-cu13` unpack into the same files.
fn wheels(facts: &Facts) -> Vec<Finding> {
    let copies = || facts.inventory.libraries().flat_map(Copies::all);
    let driver_major = facts.driver().and_then(|driver| driver.cuda_major());
    let clash = |copy: &Copy| {
        let packages = copy.wheels.iter().filter_map(|it| it.split(' ').next());
        let packages: Vec<_> = packages.collect();
        let major = driver_major.or(copy.cuda_major);
        let fits =
            |package: &&&str| major.is_some_and(|major| package.ends_with(&format!("-cu{major}")));
        let keep = packages.iter().find(fits).unwrap_or(&packages[0]);
        let (wheels, packages) = (copy.wheels.join(" and "), shell_words::join(&packages));
        Finding::warn(
            format!("{wheels} overwrite each other at {}", copy.path),
            format!(
                "pip uninstall -y {packages} && pip install {}",
                quoted(keep)
            ),
        )
    };
    let clashing = copies().filter(|copy| copy.wheels.len() > 1);
    let mut findings: Vec<_> = clashing.map(clash).collect();
    if findings.is_empty() && copies().any(|copy| !copy.wheels.is_empty()) {
        findings.push(Finding::pass("one CUDA flavour in each folder"));
    }
    findings
}

/// Judges the winner; where there is none, the copies that were refused.
fn compatibility(facts: &Facts) -> Vec<Finding> {
    let mut judged = Vec::new();
    for copies in facts.inventory.libraries() {
        match &copies.chosen {
            Ok(copy) => judged.push(copy),
            Err(_) => judged.extend(&copies.others),
        }
    }
    let mut findings: Vec<_> = judged.iter().flat_map(|copy| copy.matrix.clone()).collect();
    findings.retain(|finding| finding.status != Status::Pass);
    if findings.is_empty() && !judged.is_empty() {
        findings.push(if facts.driver().is_none() {
            Finding::unknown("no driver to judge the libraries against")
        } else if judged.iter().any(|copy| copy.version.is_none()) {
            Finding::unknown("a library's release cannot be read")
        } else {
            Finding::pass("nothing is known against these libraries, this driver and these GPUs")
        });
    }
    findings
}

fn library_path(facts: &Facts) -> Vec<Finding> {
    let Some(entries) = &facts.inventory.library_path else {
        return vec![Finding::unknown(
            "the saved tree does not hold the environment",
        )];
    };
    let problem = |entry: &PathEntry| {
        let folder = &entry.folder;
        let detail = if entry.has_stub_driver {
            format!("{folder} holds a stub that is loaded in place of the driver")
        } else if folder.is_empty() {
            let fix = "remove the leading, trailing or doubled colon from LD_LIBRARY_PATH";
            return Some(Finding::warn(
                "an empty entry loads libraries from the current folder",
                fix,
            ));
        } else if !folder.starts_with(['/', '$']) {
            format!("{folder} is relative, so it means another folder for each working folder")
        } else {
            return None;
        };
        Some(Finding::warn(
            detail,
            format!("take {folder} out of LD_LIBRARY_PATH"),
        ))
    };
    let mut findings: Vec<_> = entries.iter().filter_map(problem).collect();
    if findings.is_empty() {
        findings.push(Finding::pass(match entries.len() {
            0 => "not set".into(),
            folders => count(folders, "folder"),
        }));
    }
    let is_absent = |entry: &&PathEntry| !entry.exists && entry.folder.starts_with('/');
    if let Some(absent) = list(entries.iter().filter(is_absent).map(|entry| &entry.folder)) {
        let detail = format!("without effect, since not there: {absent}");
        findings.push(Finding::pass(detail));
    }
    findings
}
