//! The limit on open descriptors.

use std::{fs, io};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::Effect;
use crate::{Error, Result};

/// What a job needs besides its connections.
const OVERHEAD: u64 = 8;

/// What a job leaves to the program, as far as the hard limit allows.
const HEADROOM: u64 = 512;

/// Makes room for so many connections, and if it can for as many again that are being replaced.
pub(crate) fn allow_descriptors(connections: usize) -> Result<()> {
    let limit = getrlimit(Resource::Nofile);
    let [soft, hard] = [limit.current, limit.maximum].map(|it| it.unwrap_or(u64::MAX));
    let open = fs::read_dir("/proc/self/fd").map_or(0, Iterator::count);
    let needed = (open + connections) as u64 + OVERHEAD;
    let ample = needed + connections as u64;
    let may_raise = Effect::DescriptorLimit.is_enabled();
    let current = Some(hard.min(ample + HEADROOM));
    let is_raised = soft < ample
        && may_raise
        && setrlimit(Resource::Nofile, Rlimit { current, ..limit }).is_ok();
    if needed <= if is_raised { hard } else { soft } {
        return Ok(());
    }
    let limit = match may_raise {
        true => format!("the hard limit is {hard}; raise `ulimit -Hn`"),
        false => format!("the limit is {soft}; raise `ulimit -n`"),
    };
    let problem = format!("that takes {needed} descriptors, and {limit}");
    let action = format!("keep connections to {connections} ranks");
    Err(Error::io(action)(io::Error::other(problem)))
}
