//! Work as futures. There are no wakers: whoever wants a result polls when the doorbell rings.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use crate::doorbell;
use crate::engine::{self, Mark};
use crate::ffi::Result;

pub type Work = Pin<Box<dyn Future<Output = Result> + Send>>;

/// The last operation of a series that runs in the order of issue, whatever its streams.
pub type Series = Arc<Mutex<Option<Mark>>>;

/// An operation for a stream. A graph starts it once for each launch.
#[derive(Clone)]
pub struct Task {
    pub name: &'static str,
    pub start: Arc<dyn Fn() -> Work + Send + Sync>,
    /// Frees run as early as they may; everything else runs as late.
    pub is_free: bool,
    pub series: Option<Series>,
}

impl Task {
    /// An operation that may wait.
    pub fn new<F>(name: &'static str, start: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result> + Send + 'static,
    {
        Self {
            name,
            start: Arc::new(move || Box::pin(start())),
            is_free: false,
            series: None,
        }
    }

    /// An operation that finishes as soon as it starts.
    pub fn immediate(name: &'static str, run: impl Fn() -> Result + Send + Sync + 'static) -> Self {
        Self::new(name, move || std::future::ready(run()))
    }
}

pub fn poll<F: Future + ?Sized>(future: Pin<&mut F>) -> Option<F::Output> {
    match future.poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    }
}

/// Waits until `attempt` gives a value.
pub async fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    poll_fn(|_| attempt().map_or(Poll::Pending, Poll::Ready)).await
}

/// Runs all side by side, up to the first failure.
pub async fn all(mut works: Vec<Work>) -> Result {
    until(|| {
        let mut outcome = Ok(());
        works.retain_mut(|work| match poll(work.as_mut()) {
            Some(Err(failure)) => {
                outcome = Err(failure);
                false
            }
            Some(Ok(())) => false,
            None => true,
        });
        (outcome.is_err() || works.is_empty()).then_some(outcome)
    })
    .await
}

/// Runs `future`, or gives `None` if it has to wait while `stop` holds.
pub async fn unless<F: Future>(stop: impl Fn() -> bool, future: F) -> Option<F::Output> {
    let mut future = pin!(future);
    until(|| match poll(future.as_mut()) {
        None if !stop() => None,
        output => Some(output),
    })
    .await
}

/// Blocks the calling thread until `future` is done, and keeps the streams moving meanwhile.
pub fn block_on<F: Future>(future: F) -> F::Output {
    let mut future = pin!(future);
    doorbell::wait_for(|| {
        poll(future.as_mut()).or_else(|| {
            engine::lock().step();
            None
        })
    })
}
