//! The `GPUCOMM_SIM_*` variables, read once.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, fmt};

use crate::fault::Faults;
use crate::ffi::say;
use crate::os;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub i32, pub i32, pub i32);

impl FromStr for Version {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let parts: Result<Vec<u8>, _> = text.split('.').map(str::parse).collect();
        match parts.as_deref() {
            Ok(&[major, minor]) => Ok(Self(major.into(), minor.into(), 0)),
            Ok(&[major, minor, patch]) => Ok(Self(major.into(), minor.into(), patch.into())),
            _ => Err(()),
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum NvshmemMode {
    /// A GPU for each PE, all on one machine.
    Local,
    /// The same, joined by NVLink multicast.
    Multicast,
    /// A machine for each PE.
    Remote,
    /// Two machines that take the PEs in turn.
    Cyclic,
    /// One GPU, without MPS.
    SharedGpu,
    Mps,
    /// Initialization gets no further than the bootstrap.
    Failed,
}

#[derive(Clone, Copy, PartialEq)]
pub enum GdrcopyMode {
    Gdrdrv,
    DmaBuf,
    NoDriver,
}

pub struct Settings {
    pub dir: PathBuf,
    /// The launcher's rank for this process.
    pub rank: usize,
    pub devices: usize,
    /// Bytes on each device.
    pub memory: usize,
    /// How long work that nobody waits for is held back.
    pub delay: Duration,
    pub cuda: Version,
    pub nccl: Version,
    pub nvshmem: Version,
    pub nvshmem_mode: NvshmemMode,
    pub gdrcopy: Version,
    pub gdrcopy_mode: GdrcopyMode,
    pub faults: Faults,
    pub check_leaks: bool,
}

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    const NUMBER: &str = "a whole number";
    const VERSION: &str = "a version such as 2.28.9";
    let (rank, ranks) = launcher_rank().unwrap_or((0, 1));
    Settings {
        dir: read("DIR", "a folder").unwrap_or_else(|| {
            stop("GPUCOMM_SIM_DIR is not set; start this with `gpucomm run --simulate`")
        }),
        rank,
        devices: read::<u16>("DEVICES", NUMBER).map_or(ranks.max(8), usize::from),
        memory: (read::<u32>("MEMORY_MB", NUMBER).unwrap_or(16 << 10) as usize) << 20,
        delay: Duration::from_millis(read("DELAY_MS", NUMBER).unwrap_or(25)),
        cuda: read("CUDA", VERSION).unwrap_or(Version(13, 0, 0)),
        nccl: read("NCCL", VERSION).unwrap_or(Version(2, 32, 7)),
        nvshmem: read("NVSHMEM", VERSION).unwrap_or(Version(3, 9, 1)),
        nvshmem_mode: choose(
            "NVSHMEM_MODE",
            &[
                ("local", NvshmemMode::Local),
                ("multicast", NvshmemMode::Multicast),
                ("remote", NvshmemMode::Remote),
                ("cyclic", NvshmemMode::Cyclic),
                ("shared-gpu", NvshmemMode::SharedGpu),
                ("mps", NvshmemMode::Mps),
                ("failed", NvshmemMode::Failed),
            ],
        ),
        gdrcopy: read("GDRCOPY", VERSION).unwrap_or(Version(2, 6, 0)),
        gdrcopy_mode: choose(
            "GDRCOPY_MODE",
            &[
                ("gdrdrv", GdrcopyMode::Gdrdrv),
                ("dma-buf", GdrcopyMode::DmaBuf),
                ("none", GdrcopyMode::NoDriver),
            ],
        ),
        faults: read("FAULT", Faults::SYNTAX).unwrap_or_default(),
        check_leaks: read("LEAKS", "1 or 0").is_some_and(|Switch(is_on)| is_on),
    }
});

/// On or off, in the words that all of gpucomm's switches take.
struct Switch(bool);

impl FromStr for Switch {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        match text.to_ascii_lowercase().as_str() {
            "1" | "true" | "yes" | "on" => Ok(Self(true)),
            "0" | "false" | "no" | "off" => Ok(Self(false)),
            _ => Err(()),
        }
    }
}

/// A test that ran with a misspelt setting would prove nothing, so that ends the process.
fn read<T: FromStr>(name: &str, expected: &str) -> Option<T> {
    let name = format!("GPUCOMM_SIM_{name}");
    let text = env::var_os(&name).filter(|text| !text.is_empty())?;
    let value = text.to_str().and_then(|text| text.parse().ok());
    value.or_else(|| stop(&format!("{name} is {text:?}; expected {expected}")))
}

/// The first choice is the default.
fn choose<T: Copy>(name: &str, choices: &[(&str, T)]) -> T {
    let Some(text) = read::<String>(name, "a word") else {
        return choices[0].1;
    };
    let chosen = choices.iter().find(|choice| choice.0 == text);
    let unknown = || {
        let words: Vec<_> = choices.iter().map(|choice| choice.0).collect();
        stop(&format!(
            "GPUCOMM_SIM_{name} is {text:?}; expected one of {}",
            words.join(", ")
        ))
    };
    chosen.unwrap_or_else(unknown).1
}

fn stop(message: &str) -> ! {
    say(message);
    os::_exit(2)
}

fn launcher_rank() -> Option<(usize, usize)> {
    let number = |name| env::var(name).ok()?.parse().ok();
    [
        ("GPUCOMM_RANK", "GPUCOMM_SIZE"),
        ("RANK", "WORLD_SIZE"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK", "PMI_SIZE"),
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ]
    .into_iter()
    .find_map(|(rank, size)| number(rank).zip(number(size)))
}
