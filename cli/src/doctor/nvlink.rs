//! Active NVLinks, against what the model has.

use super::check::{Finding, Section, Use, for_each_device, list};
use super::facts::Facts;
use crate::machine::Gpu;

/// Models on an SXM board: their links, and the GB/s of each in both directions together.
const BOARDS: [(&str, usize, usize); 12] = [
    ("P100", 4, 40),
    ("V100", 6, 50),
    ("A100", 12, 50),
    ("A800", 8, 50),
    ("H100", 18, 50),
    ("H200", 18, 50),
    ("H20", 18, 50),
    ("H800", 8, 50),
    ("B200", 18, 100),
    ("B300", 18, 100),
    ("GB200", 18, 100),
    ("GB300", 18, 100),
];

pub(super) fn check(facts: &Facts, section: &mut Section) {
    let gpus = &facts.hardware.gpus;
    let findings = gpus
        .iter()
        .map(|gpu| (&gpu.name, judge(gpu, gpus.len() == 1)));
    section.check("nvlink", &[Use::SeveralGpus], for_each_device(findings));
}

/// `None` for a PCIe card, which has links only where a bridge is fitted.
fn board(model: &str) -> Option<(usize, usize)> {
    let model = model.to_uppercase();
    let has = |word: &str| model.split([' ', '-']).any(|part| part == word);
    let (_, links, speed) = BOARDS.into_iter().find(|(name, ..)| has(name))?;
    (!has("PCIE") && !has("NVL")).then_some((links, speed))
}

fn judge(gpu: &Gpu, is_alone: bool) -> Finding {
    let Some(nvml) = &gpu.nvml else {
        return Finding::unknown("only NVML can tell, and it did not answer");
    };
    if let Some(error) = &nvml.nvlink_error {
        return Finding::unknown(format!("cannot read every link: {error}"));
    }
    let active = nvml.nvlinks.iter().filter(|link| link.active).count();
    let inactive = nvml.nvlinks.iter().filter(|link| !link.active);
    let inactive = list(inactive.map(|link| link.number));
    let which = match &inactive {
        Some(numbers) if active > 0 => format!("; inactive: {numbers}"),
        _ => String::new(),
    };

    let model = gpu.model.as_deref().unwrap_or_default();
    match board(model) {
        Some((links, speed)) if active >= links => Finding::pass(format!(
            "{active} of {links} links active, {} GB/s",
            links * speed
        )),
        Some((links, speed)) => Finding::warn(
            format!(
                "{active} of {links} links active, {} of {} GB/s{which}",
                active * speed,
                links * speed
            ),
            if is_alone && active == 0 {
                "none needed for one GPU; a virtual machine that gets one GPU of a board has its links turned off"
            } else {
                "check `systemctl status nvidia-fabricmanager`, then `nvidia-smi nvlink --errorcounters`"
            },
        ),
        None if nvml.nvlinks.is_empty() => Finding::pass("has no NVLink"),
        None if active == 0 => Finding::pass("no NVLink bridge is fitted"),
        // Three bridges use only 12 of this chip's 18 links.
        None if active == 12 && ["H100", "H800"].iter().any(|chip| model.contains(chip)) => {
            Finding::pass("all 12 bridged links active")
        }
        None if inactive.is_none() => Finding::pass(format!("all {active} links active")),
        None => Finding::warn(
            format!("{active} of {} links active{which}", nvml.nvlinks.len()),
            "fit or reseat every NVLink bridge of the card",
        ),
    }
}
