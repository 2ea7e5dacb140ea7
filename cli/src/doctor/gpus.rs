//! The GPUs: what they are, what they support, and their PCIe links.

use super::check::{Finding, Section, Use, bytes, for_each_device};
use super::facts::Facts;
use crate::machine::{CudaGpu, Gpu};

/// The size of BAR1 where the firmware does not resize it.
const SMALL_BAR1: u64 = 256 << 20;

pub(super) fn check(facts: &Facts, mut section: Section) {
    let gpus = &facts.hardware.gpus;
    let each = |judge: &dyn Fn(&Gpu) -> Finding| {
        for_each_device(gpus.iter().map(|gpu| (&gpu.name, judge(gpu))))
    };
    let supports = |flag: fn(&CudaGpu) -> Option<bool>, otherwise: Finding| {
        each(&|gpu| match facts.cuda_gpu(gpu).map(flag) {
            Ok(Some(true)) => Finding::pass("supported"),
            Ok(Some(false)) => otherwise.clone(),
            Ok(None) => Finding::unknown("the driver does not say"),
            Err(reason) => Finding::unknown(reason),
        })
    };

    section.check(
        "gpu",
        Use::ALL,
        each(&model).into_iter().chain(missing(facts)),
    );
    section.check(
        "unified-addressing",
        Use::ALL,
        supports(
            |gpu| gpu.unified_addressing,
            Finding::fail(
                "no unified addressing",
                "use a newer GPU, or a vGPU profile with unified memory",
            ),
        ),
    );
    section.check("gpudirect-rdma", &[Use::Rdma, Use::Gdrcopy], supports(
        |gpu| gpu.gpudirect_rdma,
        Finding::lacks("no GPUDirect RDMA", "it takes a data centre or workstation GPU; NCCL works without, through host memory"),
    ));
    // Whether anything is missing without it is for the check of peer memory to say.
    section.check(
        "dma-buf",
        &[],
        supports(
            |gpu| gpu.dma_buf,
            Finding::warn(
                "not supported, so RDMA needs nvidia-peermem",
                "for DMA-BUF, use NVIDIA's open kernel modules on Linux 5.12 or newer",
            ),
        ),
    );
    section.check(
        "bar1",
        &[Use::SeveralGpus, Use::Rdma, Use::Gdrcopy],
        each(&bar1),
    );
    section.check("pcie-link", Use::ALL, each(&pcie_link));
    super::nvlink::check(facts, &mut section);
}

fn missing(facts: &Facts) -> Vec<Finding> {
    let hardware = &facts.hardware;
    let lost = hardware.nvml.iter().flat_map(|nvml| &nvml.lost);
    let lost: Vec<_> = lost
        .map(|lost| {
            Finding::fail(
                lost,
                "look for its error in `sudo dmesg | grep -i xid`, then restart the machine",
            )
        })
        .collect();
    if !lost.is_empty() || !hardware.gpus.is_empty() {
        return lost;
    }
    vec![
        if hardware.bus_is_visible || hardware.nvml.is_ok() || facts.tree.is_live() {
            Finding::fail(
                "no NVIDIA GPU found",
                "in Docker, add `--gpus all`\nto work without a GPU: gpucomm run --simulate -n 2 -- PROGRAM",
            )
        } else {
            Finding::unknown("the saved tree shows no PCI bus")
        },
    ]
}

fn model(gpu: &Gpu) -> Finding {
    let Some(model) = &gpu.model else {
        return Finding::unknown("an NVIDIA GPU whose model only its driver can tell");
    };
    let nvml = gpu.nvml.clone().unwrap_or_default();
    let parts = [
        Some(model.clone()),
        Some(class(model, nvml.brand.as_deref()).into()),
        nvml.memory_bytes.map(bytes),
        nvml.compute_capability
            .map(|(major, minor)| format!("sm_{major}{minor}")),
    ];
    Finding::pass(parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
}

fn class(model: &str, brand: Option<&str>) -> &'static str {
    let said = format!("{model} {}", brand.unwrap_or_default()).to_uppercase();
    let says = |words: &[&str]| words.iter().any(|word| said.contains(word));
    if says(&["GEFORCE", "TITAN"]) {
        "consumer"
    } else if says(&["QUADRO", "RTX", "NVS"]) && !says(&["SERVER"]) {
        "workstation"
    } else {
        "data centre"
    }
}

fn bar1(gpu: &Gpu) -> Finding {
    let from_nvml = gpu.nvml.as_ref().and_then(|nvml| nvml.bar1_bytes);
    match from_nvml.or(gpu.pci.as_ref().and_then(|pci| pci.bar1_bytes)) {
        Some(size) if size <= SMALL_BAR1 => Finding::warn(
            format!(
                "BAR1 is {}, so peers can map no more of its memory than that",
                bytes(size)
            ),
            "turn on \"Above 4G Decoding\" and \"Resizable BAR\" in the firmware setup",
        ),
        Some(size) => Finding::pass(bytes(size)),
        None => Finding::unknown("cannot read the size of BAR1"),
    }
}

fn pcie_link(gpu: &Gpu) -> Finding {
    let from_nvml = gpu.nvml.as_ref().and_then(|nvml| nvml.link);
    let Some((now, best)) = from_nvml.or(gpu.pci.as_ref().and_then(|pci| pci.link)) else {
        return Finding::unknown("cannot read the link's speed");
    };
    let state = format!("Gen{} x{}", now.generation, now.width);
    let short = format!("{state} of Gen{} x{}", best.generation, best.width);
    if now.width < best.width {
        Finding::warn(
            short,
            "reseat the card, or move it to a slot that has all its lanes",
        )
    } else if now.generation >= best.generation {
        Finding::pass(format!("{state}, the maximum"))
    } else if gpu.nvml.as_ref().is_some_and(|nvml| nvml.is_idle) {
        Finding::unknown(format!("{short}; an idle GPU slows its link"))
            .fix("run this again while the GPU is busy")
    } else {
        Finding::warn(
            short,
            "if it stays so while the GPU is busy, check the slot's speed in the firmware setup, and any riser",
        )
    }
}

#[cfg(test)]
mod tests {
    use super::class;

    #[test]
    fn models_fall_into_their_classes() {
        for (model, brand, expected) in [
            ("NVIDIA GeForce RTX 4090", None, "consumer"),
            ("NVIDIA TITAN RTX", None, "consumer"),
            ("NVIDIA RTX A6000", None, "workstation"),
            ("NVIDIA T1000", Some("NvidiaRTX"), "workstation"),
            (
                "NVIDIA RTX PRO 6000 Blackwell Server Edition",
                None,
                "data centre",
            ),
            ("Tesla V100-SXM2-32GB", Some("Tesla"), "data centre"),
            ("NVIDIA H100 80GB HBM3", Some("Nvidia"), "data centre"),
        ] {
            assert_eq!(class(model, brand), expected, "{model}");
        }
    }
}
