//! Groups. Every call joins one, if only its own, and nothing starts until the group ends.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::communicator::Communicator;
use super::link::Link;
use super::{
    IN_PROGRESS, INTERNAL_ERROR, INVALID_ARGUMENT, INVALID_USAGE, UNHANDLED_CUDA_ERROR, call,
    call_since, cuda_failed,
};
use crate::cuda::status::LAUNCH_FAILED;
use crate::cuda::{event, stream};
use crate::engine::{self, StreamId};
use crate::ffi::{Failure, Result, Status, ensure, lock};
use crate::settings::Version;
use crate::task::{self, Task, Work};

/// How an operation relates to the others of its group.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// Runs after the earlier ones of this role.
    Ordered,
    /// Runs side by side with all others.
    Send {
        peer: usize,
    },
    Receive {
        peer: usize,
    },
}

struct Operation {
    stream: StreamId,
    role: Role,
    links: Vec<Link>,
    task: Task,
    launch_event: Option<usize>,
}

/// One communicator's share of a group.
struct Batch {
    communicator: Arc<Communicator>,
    operations: Vec<Operation>,
    jobs: Vec<Work>,
}

#[derive(Default)]
struct Group {
    depth: usize,
    error: Option<Status>,
    batches: Vec<Batch>,
}

thread_local! {
    static GROUP: RefCell<Group> = RefCell::default();
}

/// Notes a failed call, so that the open group, if any, launches nothing.
pub fn spoil(status: Status) {
    let _ = GROUP.try_with(|group| {
        let mut group = group.borrow_mut();
        if group.depth > 0 {
            group.error.get_or_insert(status);
        }
    });
}

fn add(communicator: &Arc<Communicator>, put: impl FnOnce(&mut Batch)) -> Result {
    // A communicator in the program's thread-local storage may outlive `GROUP`.
    let mut group = GROUP.try_with(RefCell::take).unwrap_or_default();
    let batches = &mut group.batches;
    let index = batches
        .iter()
        .position(|batch| Arc::ptr_eq(&batch.communicator, communicator));
    let index = index.unwrap_or_else(|| {
        let communicator = communicator.clone();
        batches.push(Batch {
            communicator,
            operations: Vec::new(),
            jobs: Vec::new(),
        });
        batches.len() - 1
    });
    put(&mut batches[index]);
    if group.depth == 0 {
        return run(group.batches);
    }
    GROUP.set(group);
    Ok(())
}

/// Adds an operation for the GPU, which is launched once its `links` are connected.
pub fn launch(
    communicator: &Arc<Communicator>,
    stream: stream::Handle,
    role: Role,
    links: Vec<Link>,
    task: Task,
    launch_event: Option<usize>,
) -> Result {
    let stream = stream
        .resolve_in(|| Ok(communicator.context))
        .map_err(cuda_failed)?;
    let device = stream::context_of(stream).map_err(cuda_failed)?.device;
    ensure!(
        device == communicator.context.device,
        UNHANDLED_CUDA_ERROR,
        "the stream is on device {device}, the communicator on device {}",
        communicator.context.device
    );
    add(communicator, |batch| {
        batch.operations.push(Operation {
            stream,
            role,
            links,
            task,
            launch_event,
        })
    })
}

/// Adds work for the host, which a blocking communicator waits for.
pub fn perform(
    communicator: &Arc<Communicator>,
    job: impl Future<Output = Result> + Send + 'static,
) -> Result {
    add(communicator, |batch| batch.jobs.push(Box::pin(job)))
}

fn run(batches: Vec<Batch>) -> Result {
    let blocking = batches
        .iter()
        .filter(|batch| batch.communicator.config.blocking)
        .count();
    ensure!(
        blocking == 0 || blocking == batches.len(),
        INVALID_ARGUMENT,
        "a group cannot mix blocking and non-blocking communicators"
    );
    batches
        .iter()
        .try_for_each(Batch::check_transfers_to_self)?;
    if blocking == batches.len() {
        return task::block_on(into_work(batches));
    }

    // Non-blocking calls advance only when the program asks about one of the communicators, so
    // that "in progress" really means "not launched yet".
    let communicators: Vec<_> = batches
        .iter()
        .map(|batch| batch.communicator.clone())
        .collect();
    let whole = into_work(batches);
    let shared = Arc::new(std::sync::Mutex::new((whole, None)));
    for communicator in communicators {
        let shared = shared.clone();
        let mut asked = false;
        *lock(&communicator.in_progress) = Some(Box::pin(task::until(move || {
            let (whole, outcome) = &mut *lock(&shared);
            if std::mem::replace(&mut asked, true) && outcome.is_none() {
                *outcome = task::poll(whole.as_mut());
            }
            outcome.clone()
        })));
    }
    Err(Failure::quiet(IN_PROGRESS))
}

impl Batch {
    fn check_transfers_to_self(&self) -> Result {
        let peer = self.communicator.rank();
        let count = |role| {
            self.operations
                .iter()
                .filter(|operation| operation.role == role)
                .count()
        };
        ensure!(
            count(Role::Send { peer }) == count(Role::Receive { peer }),
            INVALID_USAGE,
            "a send to oneself needs its receive in the same group"
        );
        Ok(())
    }

    /// The jobs one by one, and then all new connections at once.
    fn take_host_work(&mut self) -> Work {
        let jobs = std::mem::take(&mut self.jobs);
        let links = self.operations.iter().flat_map(|it| &it.links);
        let links = links
            .filter_map(|link| link.connect(&self.communicator))
            .collect();
        Box::pin(async move {
            for job in jobs {
                job.await?;
            }
            task::all(links).await
        })
    }

    /// Tells whether the communicator has been aborted, or has been revoked since now.
    fn interruption(&self) -> impl Fn() -> bool + use<> {
        let (it, was_revoked) = (self.communicator.clone(), self.communicator.is_revoked());
        move || it.aborted.load(Ordering::SeqCst) || !was_revoked && it.is_revoked()
    }
}

/// Launches the batches in their order, once the host's work for all of them is done.
fn into_work(mut batches: Vec<Batch>) -> Work {
    let on_host = batches.iter_mut().map(Batch::take_host_work).collect();
    let interruptions: Vec<_> = batches.iter().map(Batch::interruption).collect();
    Box::pin(async move {
        let is_interrupted = || interruptions.iter().any(|it| it());
        let outcome = task::unless(is_interrupted, task::all(on_host)).await;
        let outcome = outcome.filter(|_| !is_interrupted());
        outcome.unwrap_or(Err(Failure::quiet(INTERNAL_ERROR)))?;
        batches
            .into_iter()
            .try_for_each(|batch| submit(batch.communicator, batch.operations).map_err(cuda_failed))
    })
}

/// Puts the operations on their first stream as one, and makes that a point of all their streams.
fn submit(communicator: Arc<Communicator>, operations: Vec<Operation>) -> Result {
    let Some(first) = operations.first() else {
        return Ok(());
    };
    let (main, name) = (
        first.stream,
        if operations.len() == 1 {
            first.task.name
        } else {
            "ncclGroupEnd"
        },
    );
    let mut others: Vec<_> = operations
        .iter()
        .map(|operation| operation.stream)
        .filter(|&id| id != main)
        .collect();
    others.sort_unstable();
    others.dedup();
    for launched in operations
        .iter()
        .filter_map(|operation| operation.launch_event)
    {
        event::record(launched, main)?;
    }

    let mut engine = engine::lock();
    let capturing = engine.is_capturing(main)?;
    for &other in &others {
        ensure!(
            engine.is_capturing(other)? == capturing,
            INVALID_USAGE,
            "a group's streams must be captured all or none"
        );
        engine.join(main, other)?;
    }
    let series = Some(communicator.series.clone());
    let graph = capturing.then(|| communicator.graphs.clone());
    let operations: Arc<[_]> = operations.into();
    let fused = Task::new(name, move || {
        let _held_by_graph = &graph;
        execute(communicator.clone(), operations.clone())
    });
    engine.submit(main, Task { series, ..fused })?;
    others
        .iter()
        .try_for_each(|&other| engine.join(other, main))
}

/// How long after a mismatch a revoke still excuses it.
const MISMATCH_PATIENCE: Duration = Duration::from_secs(2);

async fn execute(communicator: Arc<Communicator>, operations: Arc<[Operation]>) -> Result {
    // After a revoke an operation still sends what its buffer holds, and only does not wait.
    let start = |operation: &Operation| -> Work {
        let (communicator, start) = (communicator.clone(), operation.task.start.clone());
        Box::pin(async move {
            let outcome = task::unless(move || communicator.is_revoked(), start()).await;
            outcome.unwrap_or(Ok(()))
        })
    };
    let (ordered, transfers): (Vec<_>, Vec<_>) =
        operations.iter().partition(|it| it.role == Role::Ordered);
    let ordered: Vec<_> = ordered.into_iter().map(start).collect();
    let mut works: Vec<_> = transfers.into_iter().map(start).collect();
    works.push(Box::pin(async move {
        for work in ordered {
            work.await?;
        }
        Ok(())
    }));
    let outcome = task::all(works).await;
    // Calls that were held back for differing meet at the release, whose revoke may come just after.
    if outcome.as_ref().is_err_and(|it| it.status == LAUNCH_FAILED) {
        let start = Instant::now();
        let is_stopped =
            || communicator.is_revoked() || communicator.aborted.load(Ordering::SeqCst);
        task::until(|| (is_stopped() || start.elapsed() > MISMATCH_PATIENCE).then_some(())).await;
        if is_stopped() {
            return Ok(());
        }
    }
    outcome.inspect_err(|failure| {
        let mismatch = failure.status == LAUNCH_FAILED;
        communicator.fail(
            failure,
            if mismatch {
                INVALID_USAGE
            } else {
                UNHANDLED_CUDA_ERROR
            },
        );
    })
}

/// Leaves one level, and gives the batches if that was the last.
fn close() -> Result<Vec<Batch>> {
    GROUP.with_borrow_mut(|group| {
        ensure!(group.depth > 0, INVALID_USAGE, "no group is open");
        group.depth -= 1;
        if group.depth > 0 {
            return Ok(Vec::new());
        }
        let Group { error, batches, .. } = std::mem::take(group);
        error.map_or(Ok(batches), |status| Err(Failure::quiet(status)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> Status {
    call("ncclGroupStart", || {
        GROUP.with_borrow_mut(|group| group.depth += 1);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> Status {
    // Closed first, so that an injected failure ends the group as a real one does.
    let batches = close();
    call("ncclGroupEnd", || run(batches?))
}

#[repr(C)]
struct SimulationInfo {
    size: usize,
    magic: u32,
    version: u32,
    estimated_time: f32,
}

/// Launches nothing. The estimate is the number of operations, as there is no time to model.
#[unsafe(no_mangle)]
extern "C" fn ncclGroupSimulateEnd(info: Option<&mut SimulationInfo>) -> Status {
    let batches = close();
    call_since(Version(2, 22, 0), "ncclGroupSimulateEnd", || {
        let info = info.filter(|info| info.magic == 0x7468_5283);
        let info = info.ok_or(Failure::new(
            INVALID_ARGUMENT,
            "the argument was not set up by its initializer",
        ))?;
        info.estimated_time = batches?
            .iter()
            .map(|batch| batch.operations.len() as f32)
            .sum();
        Ok(())
    })
}
