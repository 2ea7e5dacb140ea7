//! Host functions on streams. They run on a thread of their own, because they may block.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, LazyLock};
use std::thread;

use super::status::INVALID_VALUE;
use super::{call, stream};
use crate::doorbell;
use crate::ffi::{Failure, Status};
use crate::task::{self, Task};

pub type HostFunction = extern "C" fn(argument: usize);

thread_local! {
    static IS_RUNNER: Cell<bool> = const { Cell::new(false) };
}

static RUNNER: LazyLock<Sender<(HostFunction, usize, Arc<AtomicBool>)>> = LazyLock::new(|| {
    let (sender, calls) = mpsc::channel::<(HostFunction, _, Arc<AtomicBool>)>();
    thread::spawn(move || {
        IS_RUNNER.set(true);
        for (function, argument, returned) in calls {
            function(argument);
            returned.store(true, Ordering::Release);
            doorbell::ring();
        }
    });
    sender
});

pub fn is_running_here() -> bool {
    IS_RUNNER.get()
}

/// Calls `function` on CUDA's own thread. The result is set once it has returned.
pub fn start(function: HostFunction, argument: usize) -> Arc<AtomicBool> {
    let returned = Arc::new(AtomicBool::new(false));
    RUNNER
        .send((function, argument, returned.clone()))
        .expect("the runner never ends");
    returned
}

#[unsafe(no_mangle)]
extern "C" fn cuLaunchHostFunc(
    stream: stream::Handle,
    function: Option<HostFunction>,
    argument: usize,
) -> Status {
    call("cuLaunchHostFunc", || {
        let function = function.ok_or(Failure::new(INVALID_VALUE, "the function is null"))?;
        stream.submit(Task::new("cuLaunchHostFunc", move || async move {
            let returned = start(function, argument);
            task::until(|| returned.load(Ordering::Acquire).then_some(Ok(()))).await
        }))
    })
}
