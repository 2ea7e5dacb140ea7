//! Waiting for a point in a stream, on behalf of either library.

use std::time::{Duration, Instant};

use cudarc::driver::DriverError;
use gpucomm_buffer::stream::Marker;

use super::Channel;
use crate::{Error, gpu::GpuUser, process};

/// How often a wait asks the library for errors of its own.
const LIBRARY_INTERVAL: Duration = Duration::from_millis(2);

/// The error type of a library's crate.
pub trait LibraryError:
    From<Error> + From<DriverError> + From<gpucomm_buffer::Error> + 'static
{
}

impl<E: From<Error> + From<DriverError> + From<gpucomm_buffer::Error> + 'static> LibraryError
    for E
{
}

/// A communicator or a world, as a wait for its work sees it.
pub trait Issuer<E>: Send + Sync {
    /// The channel whose failure or deadline ends the wait.
    fn channel(&self) -> &Channel;

    /// Its work on the GPU.
    fn gpu(&self) -> &GpuUser;

    /// Fails if its operations have been stopped. It is cheap, unless it `asks_library`.
    fn poll(&self, _asks_library: bool) -> Result<(), E> {
        Ok(())
    }

    /// The best account of an error that has ended a wait.
    fn explain(&self, error: E) -> E {
        error
    }
}

impl<E: LibraryError> dyn Issuer<E> + '_ {
    /// Whether `end` has been reached with right results. It does not wait.
    pub fn has_reached(&self, end: &Marker) -> Result<bool, E> {
        process::refuse_fork()?;
        let is_reached = end.is_reached()?;
        let healthy = self
            .channel()
            .check()
            .map_err(E::from)
            .and_then(|()| self.poll(true));
        healthy
            .map(|()| is_reached)
            .map_err(|error| self.explain(error))
    }

    /// Blocks until `end`, the deadline or a failure.
    pub fn wait(
        &self,
        what: &'static str,
        timeout: Option<Duration>,
        end: &Marker,
    ) -> Result<(), E> {
        let waited = self.channel().wait(what, timeout, self.poller(end));
        waited.map_err(|error| self.explain(error))
    }

    /// As [`wait`](Self::wait), for a task.
    pub async fn wait_async(&self, what: &'static str, end: &Marker) -> Result<(), E> {
        let waited = self.channel().wait_async(what, self.poller(end)).await;
        waited.map_err(|error| self.explain(error))
    }

    fn poller(&self, end: &Marker) -> impl FnMut() -> Result<Option<()>, E> + Send {
        let mut last_asked = Instant::now();
        move || {
            let asks_library = last_asked.elapsed() > LIBRARY_INTERVAL;
            if asks_library {
                last_asked = Instant::now();
            }
            // An abort also lets the stream run on, so that check comes second.
            let is_reached = end.is_reached()?;
            self.poll(asks_library)?;
            Ok(is_reached.then_some(()))
        }
    }
}
