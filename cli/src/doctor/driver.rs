//! The driver, the CUDA toolkit, and whether they match.

use gpucomm_locate::{Combination, Version};

use super::check::{Finding, Section, Status, Use};
use super::facts::Facts;
use super::inventory::Toolkit;
use crate::machine::Unread;

const INSTALL: &str = "install the NVIDIA driver (Ubuntu: sudo ubuntu-drivers install --gpgpu)\nin Docker, add `--gpus all`";

pub(super) fn check(facts: &Facts, section: &mut Section) {
    let management = management(facts);
    let cuda = cuda(facts).filter(|_| management.status != Status::Fail);
    section.check("driver", Use::ALL, [management].into_iter().chain(cuda));
    // Only those who compile kernels need a toolkit.
    section.check("cuda-toolkit", &[], toolkits(facts));
}

fn management(facts: &Facts) -> Finding {
    let module = facts.kernel_module.as_ref();
    let flavour = if module.is_some_and(|module| module.is_open) {
        ", open kernel module"
    } else {
        ""
    };
    match (&facts.hardware.nvml, module) {
        (Ok(nvml), _) => {
            let cuda = facts
                .driver_cuda()
                .map(|cuda| format!(", for CUDA {cuda:#}"))
                .unwrap_or_default();
            Finding::pass(format!("{}{cuda}{flavour}", nvml.driver))
        }
        (Err(Unread::NotSaved), Some(module)) => {
            Finding::pass(format!("{}{flavour}", module.release))
        }
        (Err(Unread::NotSaved), None) => {
            Finding::unknown("the saved tree does not show the driver")
        }
        (Err(Unread::Failed(reason)), _) => Finding::fail(
            format!("NVML does not work: {reason}"),
            "after an upgrade of the driver, restart the machine; otherwise see `sudo dmesg | grep NVRM`",
        ),
        (Err(Unread::Absent(reason)), _) if facts.cuda.is_ok() => {
            Finding::unknown(format!("CUDA works, but {reason}"))
                .fix("in a container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility")
        }
        (Err(Unread::Absent(reason)), Some(module)) => Finding::fail(
            format!(
                "the kernel module {} is loaded, but {reason}",
                module.release
            ),
            INSTALL,
        ),
        (Err(Unread::Absent(_)), None) => Finding::fail("no NVIDIA driver", INSTALL),
    }
}

fn cuda(facts: &Facts) -> Option<Finding> {
    Some(match facts.cuda.as_ref().err()? {
        Unread::NotSaved => return None,
        Unread::Absent(_) => Finding::fail("libcuda.so.1 does not load", INSTALL),
        Unread::Failed(reason) => Finding::fail(
            format!("CUDA does not start: {reason}"),
            if reason.contains("SYSTEM_NOT_READY") {
                "sudo systemctl start nvidia-fabricmanager"
            } else if reason.contains("STUB_LIBRARY")
                || reason.contains("MISMATCH")
                || reason.contains("COMPAT")
            {
                "take the folders `stubs` and `compat` out of LD_LIBRARY_PATH; after an upgrade, restart"
            } else {
                "sudo modprobe nvidia-uvm; if that does not help, see `sudo dmesg | grep NVRM`"
            },
        ),
    })
}

fn toolkits(facts: &Facts) -> Vec<Finding> {
    let describe = |toolkit: &Toolkit| {
        let version = toolkit.version.as_deref().unwrap_or("an unknown release");
        let compiler = if toolkit.has_compiler {
            ""
        } else {
            ", without nvcc"
        };
        format!("{version} at {}{compiler}", toolkit.root)
    };
    let (first, others) = match facts.inventory.toolkits.as_deref() {
        Err(reason) => return vec![Finding::fail(reason, "unset CUDA_HOME")],
        Ok([]) => return vec![Finding::pass("none; one is needed only to compile kernels")],
        Ok([first, others @ ..]) => (first, others),
    };
    let mut findings = judge_toolkit(facts, first.version.as_deref(), describe(first));
    for other in others {
        findings.push(Finding::pass(format!("also {}", describe(other))));
    }
    findings
}

fn judge_toolkit(facts: &Facts, version: Option<&str>, toolkit: String) -> Vec<Finding> {
    let version = version.and_then(|version| version.parse::<Version>().ok());
    let Some((version, driver)) = version.zip(facts.driver()) else {
        let detail = format!("{toolkit}; cannot compare it with a driver");
        return vec![Finding::unknown(detail)];
    };
    let judged = Combination::new().cuda(version).driver(driver).judge();
    let mut findings: Vec<_> = judged.iter().map(Finding::from).collect();
    findings.retain(|finding| finding.status != Status::Pass);
    findings.push(match facts.driver_cuda() {
        _ if !findings.is_empty() => Finding::pass(toolkit),
        Some(newest) if (newest.major, newest.minor) < (version.major, version.minor) => {
            Finding::warn(
                format!(
                    "{toolkit} is newer than the driver's CUDA {newest:#}, so its PTX will not load"
                ),
                "compile for the GPU's own architecture (-arch=native), or upgrade the driver",
            )
        }
        _ => Finding::pass(format!("{toolkit}, which the driver runs")),
    });
    findings
}
