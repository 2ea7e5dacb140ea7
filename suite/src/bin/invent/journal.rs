//! The folder through which the driver and the ranks of one run talk, apart from the code under test.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::program::Program;

/// Runs its arguments as a rank, with the folder as `$0`. It keeps the rank's output and status, and
/// hides the status from the launcher, which so ends no rank before the time limit.
pub const KEEPER: &str =
    r#"("$@") >"$0/$GPUCOMM_RANK.output" 2>&1; echo $? >"$0/$GPUCOMM_RANK.status""#;

/// Stands for the contents of a buffer.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Digest {
    first: u32,
    hash: u64,
}

impl Digest {
    pub fn of(values: &[u32]) -> Self {
        let mut hasher = DefaultHasher::new();
        values.hash(&mut hasher);
        let (first, hash) = (values[0], hasher.finish());
        Self { first, hash }
    }
}

#[derive(Debug, Deserialize, Serialize)]
pub enum Event {
    Began(usize),
    Read(usize, Digest),
    /// The fault is about to strike.
    Fault,
    /// A call has returned an error.
    Error(Blame),
    /// The grace is ending the process.
    Stuck(Blame),
    /// The rank has summed the tokens of these ranks after the failure.
    WentOn(Vec<usize>, u32),
    /// The rank has dropped everything, and is about to exit.
    Returned,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Blame {
    pub culprit: Option<usize>,
    pub is_timeout: bool,
    pub is_mismatch: bool,
    pub message: String,
}

pub struct Journal {
    folder: PathBuf,
    events: File,
}

impl Journal {
    pub fn open(folder: &Path) -> Result<Self> {
        let events = File::options()
            .create(true)
            .append(true)
            .open(folder.join("events"))?;
        let folder = folder.into();
        Ok(Self { folder, events })
    }

    pub fn set_program(&self, program: &Program) -> Result<()> {
        Ok(fs::write(self.folder.join("program"), program.to_string())?)
    }

    pub fn program(&self) -> Result<Program> {
        Ok(ron::from_str(&fs::read_to_string(
            self.folder.join("program"),
        )?)?)
    }

    /// Appends with one write, so the events of all ranks are whole and in the order of time.
    pub fn add(&self, rank: usize, event: Event) {
        let line = ron::to_string(&(rank, event)).expect("events are plain data") + "\n";
        (&self.events)
            .write_all(line.as_bytes())
            .expect("the journal is writable");
    }

    /// Each event with its rank.
    pub fn events(&self) -> Result<Vec<(usize, Event)>> {
        let text = fs::read_to_string(self.folder.join("events"))?;
        let lines = text.split_inclusive('\n').filter(|it| it.ends_with('\n'));
        lines.map(|line| Ok(ron::from_str(line)?)).collect()
    }

    /// The status as a shell gives it, once the rank has ended.
    pub fn status(&self, rank: usize) -> Option<u8> {
        let text = fs::read_to_string(self.folder.join(format!("{rank}.status")));
        text.ok()?.trim().parse().ok()
    }

    pub fn output(&self, rank: usize) -> String {
        let bytes = fs::read(self.folder.join(format!("{rank}.output")));
        String::from_utf8_lossy(&bytes.unwrap_or_default()).into()
    }
}
