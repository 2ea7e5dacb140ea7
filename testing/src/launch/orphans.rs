//! Processes that outlive the rank that started them, daemons included.

use std::collections::HashSet;
use std::{fs, io};

use rustix::process::{
    Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, waitpid,
};

/// Makes this process the parent of every descendant that loses its own. Dropping it ends all
/// children, so it is only for a process that does nothing but run one job.
pub(super) struct Orphans {
    spared: Vec<Pid>,
    inherited: Vec<Pid>,
}

impl Orphans {
    pub(super) fn adopt() -> io::Result<Self> {
        set_child_subreaper(Some(getpid()))?;
        // After `helper & exec gpucomm run ...` there are children that are no part of the job.
        Ok(Self {
            spared: children(),
            inherited: children(),
        })
    }

    /// Leaves today's children, such as the MPS daemon, running until `self` is dropped.
    pub(super) fn spare_present_children(&mut self) {
        self.spared = children();
    }

    /// Collects the orphans that have exited, so that a long job gathers no zombies.
    pub(super) fn reap(&self, ranks: &HashSet<Pid>) {
        for pid in children() {
            if !ranks.contains(&pid) && !self.spared.contains(&pid) {
                let _ = waitpid(Some(pid), WaitOptions::NOHANG);
            }
        }
    }

    /// Ends every child that is not spared, and then their children, which become ours.
    pub(super) fn end(&self) {
        let mut spared = self.spared.clone();
        while let Some(pid) = children().into_iter().find(|pid| !spared.contains(pid)) {
            if kill_process(pid, Signal::KILL).is_ok() {
                let _ = waitpid(Some(pid), WaitOptions::empty());
            } else {
                // It has become another user's.
                spared.push(pid);
            }
        }
    }
}

impl Drop for Orphans {
    fn drop(&mut self) {
        self.spared = std::mem::take(&mut self.inherited);
        self.end();
    }
}

/// `/proc/self/task/*/children` would be quicker, but not every kernel has it.
fn children() -> Vec<Pid> {
    let me = getpid().as_raw_nonzero().get();
    let child = |entry: fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        // "pid (name) state parent ...", where the name may hold anything.
        let after_name = stat.rsplit(|&byte| byte == b')').next()?;
        let parent = str::from_utf8(after_name).ok()?.split_whitespace().nth(1)?;
        (parent.parse() == Ok(me)).then_some(pid)
    };
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(child).collect()
}
