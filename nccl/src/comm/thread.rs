//! Threads for C calls that nothing can interrupt.

use std::sync::mpsc::{Receiver, TryRecvError, sync_channel};

use crate::{Error, Result};

/// Runs a call that may block for good where it can be left behind.
pub(crate) fn spawn<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<std::thread::JoinHandle<T>> {
    let thread = std::thread::Builder::new()
        .name("gpucomm-nccl".into())
        .spawn(work);
    thread.map_err(|error| Error::Thread {
        reason: error.to_string(),
    })
}

/// The result of a thread that may be left behind, which then drops that result itself.
pub(crate) struct Background<T> {
    pub thread: std::thread::JoinHandle<()>,
    result: Receiver<Result<T>>,
}

impl<T: Send + 'static> Background<T> {
    pub fn start(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<Self> {
        let (sender, result) = sync_channel(1);
        Ok(Self {
            thread: spawn(move || drop(sender.send(work())))?,
            result,
        })
    }

    pub fn poll(&self) -> Result<Option<T>> {
        match self.result.try_recv() {
            Ok(result) => result.map(Some),
            Err(TryRecvError::Empty) => Ok(None),
            Err(TryRecvError::Disconnected) => Err(Error::Aborted { how: "aborted" }),
        }
    }
}
