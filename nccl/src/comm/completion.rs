//! Waiting for operations, with a deadline.

use std::time::Duration;

use gpucomm_buffer::stream::Marker;

use crate::{Communicator, Result};

/// The end of the work that a communicator's stream held at one moment.
#[derive(Debug)]
#[must_use = "a completion does nothing unless it is waited on"]
pub struct Completion {
    marker: Marker,
    comm: Communicator,
}

impl Communicator {
    /// Marks the work that this handle's stream holds now, to wait for it later.
    pub fn completion(&self) -> Result<Completion> {
        self.core.check()?;
        Ok(Completion {
            marker: self.op_stream.marker()?,
            comm: self.clone(),
        })
    }

    /// Waits for the work that this handle's stream holds now; see [`Completion::wait`].
    pub fn synchronize(&self) -> Result<()> {
        self.core.check()?;
        self.core
            .wait("synchronize", None, &self.op_stream.marker()?)
    }
}

impl Completion {
    /// Whether the work is done. It does not wait.
    pub fn is_complete(&self) -> Result<bool> {
        self.comm.core.check_process()?;
        let is_reached = self.marker.is_reached()?;
        self.comm.check()?;
        Ok(is_reached)
    }

    /// Blocks until the work is done. If a peer fails or the job's deadline passes first, the
    /// communicator is stopped and the error names the rank.
    pub fn wait(&self) -> Result<()> {
        self.comm.core.wait("a completion", None, &self.marker)
    }

    /// As [`wait`](Self::wait), with a deadline of its own. To give up without stopping the
    /// communicator, poll [`is_complete`](Self::is_complete).
    pub fn wait_timeout(&self, timeout: Duration) -> Result<()> {
        self.comm
            .core
            .wait("a completion", Some(timeout), &self.marker)
    }
}
