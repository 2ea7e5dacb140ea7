//! Every copy of NCCL, NVSHMEM and GDRCopy, and the one that wins.

use super::check::{Finding, Section, Status, Use};
use super::facts::Facts;
use super::inventory::{Copies, Copy, Part};
use crate::machine::{LoadedLibrary, Reading, Unread};
use crate::terminal::count;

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
    section.check(
        "nvshmem-build",
        &[Use::Rdma],
        inventory
            .nvshmem
            .chosen
            .iter()
            .flat_map(|copy| build(facts, copy)),
    );
    section.check("wheels", Use::JOBS, wheels(facts));
    section.check("compatibility", Use::JOBS, compatibility(facts));
    section.check("ld-library-path", Use::ALL, library_path(facts));
}

pub(super) fn copies(name: &str, copies: &Copies, loaded: &Reading<LoadedLibrary>) -> Vec<Finding> {
    let id = name.to_lowercase();
    let reinstall = match name {
        "GDRCopy" => "reinstall GDRCopy, or set GDRCOPY_HOME to another copy".to_owned(),
        _ => format!(
            "gpucomm install {id}    (or set {}_HOME to another copy)",
            name.to_uppercase()
        ),
    };
    let mut findings = vec![match (&copies.chosen, loaded) {
        (Ok(copy), Ok(loaded)) if loaded.path == copy.path => Finding::pass(describe(
            copy,
            Some(&loaded.version),
            &format!("loads, from {}", copy.origin),
        )),
        (Ok(copy), Ok(loaded)) => Finding::warn(
            describe(
                copy,
                None,
                &format!(
                    "would be built against, but {} at {} is loaded",
                    loaded.version, loaded.path
                ),
            ),
            format!("set {}_HOME to the one that you mean", name.to_uppercase()),
        ),
        (Err(Unread::Absent(_)), Ok(loaded)) => {
            Finding::pass(format!("{} loads\n  {}", loaded.version, loaded.path))
        }
        (Ok(copy), Err(Unread::NotSaved)) => Finding::unknown(describe(
            copy,
            None,
            &format!(
                "wins, from {}; a saved tree cannot show that it loads",
                copy.origin
            ),
        )),
        (Ok(copy), Err(reason)) => Finding::fail(
            describe(copy, None, &format!("does not load: {reason}")),
            reinstall,
        ),
        (Err(Unread::Absent(remedy)), Err(_)) => {
            Finding::lacks(format!("{name} is not installed"), remedy)
        }
        (Err(reason), _) => Finding::fail(reason.to_string(), reinstall),
    }];
    if let Ok(
        copy @ Copy {
            other_headers: Some(headers),
            ..
        },
    ) = &copies.chosen
    {
        let binary = copy.version.as_deref().unwrap_or("another release");
        findings.push(Finding::warn(
            format!("the headers say {headers} and the binary {binary}; the binary counts"),
            format!(
                "install the headers of {binary}, or set {}_INCLUDE_DIR to them",
                name.to_uppercase()
            ),
        ));
    }
    let unused = |copy: &Copy| {
        Finding::pass(describe(
            copy,
            None,
            &format!("is not used: {}", copy.reason),
        ))
    };
    findings.extend(copies.others.iter().map(unused));
    findings
}

/// What the loaded library says of its version beats what its files say.
fn describe(copy: &Copy, loaded: Option<&String>, fate: &str) -> String {
    let version = loaded
        .or(copy.version.as_ref())
        .map_or("an unknown release", String::as_str);
    let cuda = copy
        .cuda_major
        .map(|major| format!(" for CUDA {major}"))
        .unwrap_or_default();
    format!("{version}{cuda} {fate}\n  {}", copy.path)
}

/// Wheels are built with everything, so a missing library matters only for a part that is in use.
fn build(facts: &Facts, copy: &Copy) -> Vec<Finding> {
    let Some(parts) = &copy.parts else {
        return vec![Finding::unknown("no header says how it was configured")];
    };
    let names = |wanted: &dyn Fn(&Part) -> bool| {
        let names: Vec<_> = parts
            .iter()
            .filter(|part| wanted(part))
            .map(|part| part.name.as_str())
            .collect();
        (!names.is_empty()).then(|| names.join(", "))
    };
    let lists = [
        (
            "ready",
            names(&|part| part.enabled && part.missing.is_empty()),
        ),
        (
            "built in, but not on the loader's path",
            names(&|part| part.enabled && !part.missing.is_empty()),
        ),
        ("built without", names(&|part| !part.enabled)),
    ];
    let mut findings: Vec<_> = lists
        .into_iter()
        .filter_map(|(label, names)| Some(Finding::pass(format!("{label}: {}", names?))))
        .collect();

    let get = |name| facts.settings.get(name);
    let transport =
        get("NVSHMEM_REMOTE_TRANSPORT").or((!facts.hardware.nics.is_empty()).then_some("ibrc"));
    let in_use = [
        transport,
        get("NVSHMEM_BOOTSTRAP"),
        get("NVSHMEM_BOOTSTRAP_PMI"),
    ];
    for part in parts {
        let word = part
            .name
            .split(' ')
            .next()
            .unwrap_or_default()
            .trim_start_matches("Open");
        if !in_use
            .iter()
            .flatten()
            .any(|chosen| chosen.eq_ignore_ascii_case(word))
        {
            continue;
        }
        if !part.enabled {
            findings.push(Finding::warn(
                format!("the {} is chosen but was not built", part.name),
                "gpucomm install nvshmem",
            ));
        } else if !part.missing.is_empty() {
            let missing = part.missing.join(", ");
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
    let copies = facts
        .inventory
        .libraries()
        .into_iter()
        .flat_map(Copies::all);
    let from_wheels: Vec<_> = copies.filter(|copy| !copy.wheels.is_empty()).collect();
    let clash = |copy: &&Copy| {
        let packages: Vec<_> = copy
            .wheels
            .iter()
            .filter_map(|wheel| wheel.split(' ').next())
            .collect();
        let major = facts
            .driver()
            .and_then(|driver| driver.cuda_major())
            .or(copy.cuda_major);
        let fits =
            |package: &&&str| major.is_some_and(|major| package.ends_with(&format!("-cu{major}")));
        let keep = packages.iter().find(fits).or(packages.first())?;
        (packages.len() > 1).then(|| {
            Finding::warn(
                format!(
                    "{} overwrite each other at {}",
                    copy.wheels.join(" and "),
                    copy.path
                ),
                format!(
                    "pip uninstall -y {} && pip install {keep}",
                    packages.join(" ")
                ),
            )
        })
    };
    let mut findings: Vec<_> = from_wheels.iter().filter_map(clash).collect();
    if findings.is_empty() && !from_wheels.is_empty() {
        findings.push(Finding::pass("one CUDA flavour in each folder"));
    }
    findings
}

/// Judges the winner; where there is none, the copies that were refused.
fn compatibility(facts: &Facts) -> Vec<Finding> {
    let judged = facts
        .inventory
        .libraries()
        .into_iter()
        .flat_map(|copies| match &copies.chosen {
            Ok(copy) => std::slice::from_ref(copy),
            Err(_) => &copies.others,
        });
    let judged: Vec<_> = judged.collect();
    let problems = judged
        .iter()
        .flat_map(|copy| &copy.matrix)
        .filter(|finding| finding.status != Status::Pass);
    let mut findings = Vec::new();
    for problem in problems {
        if !findings.contains(problem) {
            findings.push(problem.clone());
        }
    }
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
    let problem = |entry: &super::inventory::PathEntry| {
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
    findings.dedup();
    let absent: Vec<_> = entries
        .iter()
        .filter(|entry| !entry.exists && entry.folder.starts_with('/'))
        .map(|entry| entry.folder.as_str())
        .collect();
    if findings.is_empty() {
        findings.push(Finding::pass(match entries.len() {
            0 => "not set".into(),
            folders => count(folders, "folder"),
        }));
    }
    if !absent.is_empty() {
        findings.push(Finding::pass(format!(
            "without effect, since not there: {}",
            absent.join(", ")
        )));
    }
    findings
}
