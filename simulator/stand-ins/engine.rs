//! Streams, and the order in which their work runs.
//!
//! The order is the least helpful one that CUDA allows. Work waits until somebody needs it, or
//! until it is old, and frees go first. So a missing dependency shows as a stale value or a use
//! after free, where hardware would usually get away with it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::capture::{Captures, Node};
use crate::cuda::status::{INVALID_HANDLE, NOT_READY};
use crate::ffi::{self, Failure, Result, Status, new_handle};
use crate::settings::SETTINGS;
use crate::task::{self, Task, Work};

pub type StreamId = usize;
pub type ContextId = usize;

/// The point at which a stream has finished its first `count` operations.
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    stream: StreamId,
    count: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Flavor {
    Legacy,
    /// Ordered against the legacy stream, as per-thread streams are.
    Blocking,
    NonBlocking,
}

struct Operation {
    after: Vec<Mark>,
    /// Absent where the operation only orders others.
    task: Option<Task>,
    started: Option<Work>,
    issued: Instant,
}

pub struct Stream {
    pub context: ContextId,
    pub flavor: Flavor,
    pub priority: i32,
    queue: VecDeque<Operation>,
    done: usize,
    /// How far the stream may run.
    released: usize,
    /// How far the program has asked about it.
    queried: usize,
    last_free: usize,
    destroyed: bool,
}

impl Stream {
    fn issued(&self) -> usize {
        self.done + self.queue.len()
    }
}

pub struct Engine {
    streams: BTreeMap<StreamId, Stream>,
    /// As on a GPU, a fault fails every later wait on its context.
    faults: BTreeMap<ContextId, Status>,
    pub captures: Captures,
    finished: u64,
}

pub fn lock() -> MutexGuard<'static, Engine> {
    static ENGINE: Mutex<Engine> = Mutex::new(Engine {
        streams: BTreeMap::new(),
        faults: BTreeMap::new(),
        captures: Captures::new(),
        finished: 0,
    });
    ffi::lock(&ENGINE)
}

/// Lets the streams run as far as `marks`, and waits until they have.
pub async fn reach(marks: Vec<Mark>) {
    task::until(|| lock().try_reach(&marks).then_some(())).await;
}

/// Blocks until `marks` are reached, then reports any fault of `context`.
pub fn wait(context: ContextId, marks: Vec<Mark>) -> Result {
    crate::doorbell::wait_for(|| lock().try_reach(&marks).then_some(()));
    lock().health(context)
}

/// Keeps work moving that no thread of the program waits for.
fn background() -> &'static Thread {
    static THREAD: OnceLock<Thread> = OnceLock::new();
    THREAD.get_or_init(|| {
        let run = || loop {
            thread::sleep(Duration::from_millis(2));
            let mut engine = lock();
            engine.step();
            let idle = engine
                .streams
                .values()
                .all(|stream| stream.queue.is_empty());
            drop(engine);
            if idle {
                thread::park();
            }
        };
        thread::spawn(run).thread().clone()
    })
}

impl Engine {
    pub fn create(&mut self, context: ContextId, flavor: Flavor, priority: i32) -> StreamId {
        background();
        let id = new_handle();
        let stream = Stream {
            context,
            flavor,
            priority,
            queue: VecDeque::new(),
            done: 0,
            released: 0,
            queried: 0,
            last_free: 0,
            destroyed: false,
        };
        self.streams.insert(id, stream);
        id
    }

    /// The stream's remaining work still runs.
    pub fn destroy(&mut self, id: StreamId) {
        if let Some(stream) = self.streams.get_mut(&id) {
            stream.destroyed = true;
        }
        self.sweep();
    }

    fn sweep(&mut self) {
        self.streams
            .retain(|_, stream| !(stream.destroyed && stream.queue.is_empty()));
    }

    pub fn stream(&self, id: StreamId) -> Result<&Stream> {
        let stream = self.streams.get(&id).filter(|stream| !stream.destroyed);
        stream.ok_or_else(|| {
            Failure::new(
                INVALID_HANDLE,
                format!("stream {id:#x} was destroyed or never existed"),
            )
        })
    }

    pub fn health(&self, context: ContextId) -> Result {
        self.faults
            .get(&context)
            .map_or(Ok(()), |&status| Err(Failure::quiet(status)))
    }

    /// Ends a context: what can finish does, and the rest is abandoned.
    pub fn reset(&mut self, context: ContextId) {
        self.flush();
        self.faults.remove(&context);
        for stream in self
            .streams
            .values_mut()
            .filter(|stream| stream.context == context)
        {
            stream.done = stream.issued();
            stream.queue.clear();
        }
    }

    fn ends(&self, of: impl Fn(StreamId, &Stream) -> bool) -> Vec<Mark> {
        let busy = self
            .streams
            .iter()
            .filter(|(id, stream)| !stream.queue.is_empty() && of(**id, stream));
        busy.map(|(&id, stream)| Mark {
            stream: id,
            count: stream.issued(),
        })
        .collect()
    }

    pub fn context_ends(&self, context: ContextId) -> Vec<Mark> {
        self.ends(|_, stream| stream.context == context)
    }

    /// All that a new operation on the stream would have to wait for.
    pub fn stream_ends(&self, id: StreamId) -> Result<Vec<Mark>> {
        let this = self.stream(id)?;
        Ok(self.ends(|other_id, other| {
            let implicit = matches!(
                (this.flavor, other.flavor),
                (Flavor::Legacy, Flavor::Blocking) | (Flavor::Blocking, Flavor::Legacy)
            );
            other_id == id || implicit && other.context == this.context
        }))
    }

    /// Adds `task` to the stream, or to the graph that the stream is capturing.
    pub fn submit(&mut self, id: StreamId, task: Task) -> Result {
        if self.is_capturing(id)? {
            return self.captures.add(id, Node::Task(task));
        }
        self.enqueue(id, Vec::new(), Some(task)).map(drop)
    }

    pub fn enqueue(
        &mut self,
        id: StreamId,
        mut after: Vec<Mark>,
        task: Option<Task>,
    ) -> Result<Mark> {
        self.health(self.stream(id)?.context)?;
        after.extend(self.stream_ends(id)?);
        let count = self.stream(id)?.issued() + 1;
        let mark = Mark { stream: id, count };
        if let Some(series) = task.as_ref().and_then(|task| task.series.as_ref()) {
            after.extend(ffi::lock(series).replace(mark));
        }
        after.retain(|&mark| !self.reached(mark));

        let stream = self.streams.get_mut(&id).expect("looked up above");
        if task.is_none() && after.is_empty() {
            stream.done = count;
            return Ok(mark);
        }
        if task.as_ref().is_some_and(|task| task.is_free) {
            stream.last_free = count;
        }
        let issued = Instant::now();
        stream.queue.push_back(Operation {
            after,
            task,
            started: None,
            issued,
        });
        background().unpark();
        Ok(mark)
    }

    pub fn reached(&self, mark: Mark) -> bool {
        self.streams
            .get(&mark.stream)
            .is_none_or(|stream| stream.done >= mark.count)
    }

    fn try_reach(&mut self, marks: &[Mark]) -> bool {
        for mark in marks {
            if let Some(stream) = self.streams.get_mut(&mark.stream) {
                stream.released = stream.released.max(mark.count);
            }
        }
        self.step();
        marks.iter().all(|&mark| self.reached(mark))
    }

    /// Answers `NOT_READY` the first time that it is asked about unfinished work, then runs it.
    pub fn query(&mut self, context: ContextId, marks: &[Mark]) -> Result {
        let mut asked_before = true;
        for mark in marks {
            if let Some(stream) = self.streams.get_mut(&mark.stream) {
                asked_before &= stream.queried.max(stream.done) >= mark.count;
                stream.queried = stream.queried.max(mark.count);
            }
        }
        let ready =
            marks.iter().all(|&mark| self.reached(mark)) || asked_before && self.try_reach(marks);
        self.health(context)?;
        if ready {
            Ok(())
        } else {
            Err(Failure::quiet(NOT_READY))
        }
    }

    /// Runs everything that can run without waiting.
    pub fn flush(&mut self) {
        self.try_reach(&self.ends(|_, _| true));
    }

    fn unfinished(&self, limit: impl Fn(&Stream) -> usize) -> Vec<Mark> {
        let behind = self
            .streams
            .iter()
            .filter(|(_, stream)| limit(stream) > stream.done);
        behind
            .map(|(&id, stream)| Mark {
                stream: id,
                count: limit(stream),
            })
            .collect()
    }

    /// Runs the work that has been released or has grown old.
    pub fn step(&mut self) {
        for stream in self.streams.values_mut() {
            let old = stream
                .queue
                .partition_point(|operation| operation.issued.elapsed() >= SETTINGS.delay);
            stream.released = stream.released.max(stream.done + old);
        }
        loop {
            let due = self.unfinished(|stream| stream.released);
            if due.is_empty() {
                break;
            }
            let before = self.finished;
            for mark in self.unfinished(|stream| stream.last_free) {
                self.advance(mark);
            }
            if due.into_iter().filter(|&mark| !self.advance(mark)).count() == 0 {
                break;
            }
            // What is waiting for a peer may be waiting, through it, for another of our streams.
            for mark in self.unfinished(Stream::issued) {
                self.advance(mark);
            }
            if self.finished == before {
                break;
            }
        }
        self.sweep();
    }

    /// Runs what `target` depends on, and nothing else but frees. False if something has to wait.
    fn advance(&mut self, target: Mark) -> bool {
        while !self.reached(target) {
            let head = &self.streams[&target.stream].queue[0];
            // These are older than the head, so the recursion visits no stream twice.
            if !head
                .after
                .clone()
                .into_iter()
                .all(|mark| self.advance(mark))
            {
                return false;
            }
            if !self.run_ready_free() && !self.reached(target) && !self.run_head(target.stream) {
                return false;
            }
        }
        true
    }

    /// Runs one free, or one step towards one, if any needs no other work first.
    fn run_ready_free(&mut self) -> bool {
        let ready = self.streams.iter().find(|(_, stream)| {
            stream.queue.front().is_some_and(|head| {
                head.task.as_ref().is_none_or(|task| task.is_free)
                    && head.after.iter().all(|&mark| self.reached(mark))
            })
        });
        ready.map(|(&id, _)| id).is_some_and(|id| self.run_head(id))
    }

    /// Polls the stream's first operation, if what it depends on is done. True if it finished.
    fn run_head(&mut self, id: StreamId) -> bool {
        let after = &self.streams[&id].queue[0].after;
        if !after.iter().all(|&mark| self.reached(mark)) {
            return false;
        }
        let stream = self.streams.get_mut(&id).expect("indexed above");
        let head = &mut stream.queue[0];
        if let Some(task) = &head.task
            && (task.is_free || !self.faults.contains_key(&stream.context))
        {
            let work = head.started.get_or_insert_with(|| (task.start)());
            let Some(outcome) = task::poll(work.as_mut()) else {
                return false;
            };
            if let Err(failure) = outcome {
                failure.report(task.name);
                self.faults.entry(stream.context).or_insert(failure.status);
            }
        }
        stream.queue.pop_front();
        stream.done += 1;
        self.finished += 1;
        true
    }
}
