//! GDRCopy's kernel module and its device node.

use std::os::unix::fs::{FileTypeExt, MetadataExt};

use anyhow::Result;
use gpucomm_locate::Version;
use rustix::fs::{Access, access, major};
use serde::{Deserialize, Serialize};

use super::check::{Finding, Section, Use};
use super::facts::Facts;
use crate::machine::Tree;

const NODE: &str = "dev/gdrdrv";

#[derive(Serialize, Deserialize)]
struct Node {
    /// `None` if it is not a character device.
    major: Option<u32>,
    accessible: bool,
}

impl Node {
    fn read(tree: &Tree) -> Option<Self> {
        let metadata = tree.metadata(NODE)?;
        Some(Self {
            major: metadata
                .file_type()
                .is_char_device()
                .then(|| major(metadata.rdev())),
            accessible: if tree.is_live() {
                access(tree.root().join(NODE), Access::READ_OK | Access::WRITE_OK).is_ok()
            } else {
                // Who we are says nothing about another machine's users.
                metadata.mode() & 0o006 == 0o006
            },
        })
    }
}

pub(super) fn check(facts: &Facts, mut section: Section) -> Result<()> {
    let copies = &facts.inventory.gdrcopy;
    let loaded = facts.gdrcopy.as_ref().ok().map(|loaded| &loaded.version);
    let library = loaded.or_else(|| copies.chosen.as_ref().ok()?.version.as_ref());
    let library = library.and_then(|version| version.parse().ok());
    section.check(
        "gdrcopy",
        &[Use::Gdrcopy],
        super::libraries::copies("GDRCopy", copies, &facts.gdrcopy),
    );
    section.check("gdrdrv", &[Use::Gdrcopy], module(facts, library)?);
    Ok(())
}

fn module(facts: &Facts, library: Option<Version>) -> Result<Vec<Finding>> {
    let tree = facts.tree;
    let devices = tree.lines("proc/devices").unwrap_or_default();
    let characters = devices.iter().take_while(|line| !line.starts_with("Block"));
    let drivers: Vec<(u32, &str)> = characters
        .filter_map(|line| line.split_once(' '))
        .filter_map(|(number, name)| Some((number.parse().ok()?, name.trim())))
        .collect();
    let registered = drivers
        .iter()
        .find(|(_, name)| *name == "gdrdrv")
        .map(|&(major, _)| major);
    if registered.is_none() && !facts.has_module("gdrdrv") {
        return Ok(vec![without_module(facts, library, !devices.is_empty())]);
    }

    let create = match registered {
        Some(major) => format!("sudo mknod -m 666 /dev/gdrdrv c {major} 0"),
        None => {
            "sudo mknod -m 666 /dev/gdrdrv c $(awk '$2 == \"gdrdrv\" {print $1}' /proc/devices) 0"
                .into()
        }
    };
    let recreate = format!("sudo rm /dev/gdrdrv && {create}");
    let version = tree.value("sys/module/gdrdrv/version");
    let node = tree
        .fact("gdrdrv", || Node::read(tree))?
        .unwrap_or_else(|| Node::read(tree));
    let mut findings = vec![match node {
        None => Finding::lacks(
            "gdrdrv is loaded, but /dev/gdrdrv does not exist",
            format!("{create}\nDocker: --device /dev/gdrdrv"),
        ),
        Some(Node {
            major: Some(found), ..
        }) if registered.is_some_and(|major| major != found) => {
            let owner = drivers
                .iter()
                .find(|(major, _)| *major == found)
                .map_or("no driver", |(_, name)| name);
            Finding::lacks(
                format!(
                    "/dev/gdrdrv has major number {found}, which belongs to {owner}, not to gdrdrv"
                ),
                recreate,
            )
        }
        Some(Node { major: None, .. }) if tree.is_live() => {
            Finding::lacks("/dev/gdrdrv is not a character device", recreate)
        }
        Some(Node {
            accessible: false, ..
        }) => Finding::lacks(
            "no permission to read and write /dev/gdrdrv",
            "sudo chmod a+rw /dev/gdrdrv",
        ),
        Some(Node { major, .. }) if major.and(registered).is_none() => {
            Finding::unknown("cannot compare the major numbers of /dev/gdrdrv and gdrdrv")
        }
        Some(_) => Finding::pass(match &version {
            Some(version) => format!("version {version} is loaded, and /dev/gdrdrv is usable"),
            None => "loaded, and /dev/gdrdrv is usable".into(),
        }),
    }];
    let version = version.and_then(|version| version.parse::<Version>().ok());
    if let Some((module, library)) = version
        .zip(library)
        .filter(|(module, library)| module.major != library.major)
    {
        findings.push(Finding::lacks(
            format!("gdrdrv {module:#} does not serve libgdrapi {library:#}"),
            "install both from one release of GDRCopy",
        ));
    }
    Ok(findings)
}

fn without_module(facts: &Facts, library: Option<Version>, saw_devices: bool) -> Finding {
    if library >= Some(Version::new(2, 6, 0)) && facts.driver_cuda() >= Some(Version::new(13, 3, 0))
    {
        Finding::pass("not loaded, and not needed: this GDRCopy and driver map through DMA-BUF")
    } else if saw_devices || facts.modules.is_some() {
        Finding::lacks(
            "gdrdrv is not loaded",
            "install GDRCopy's gdrdrv-dkms package, then: sudo modprobe gdrdrv",
        )
    } else {
        Finding::unknown("cannot read which kernel modules are loaded")
    }
}
