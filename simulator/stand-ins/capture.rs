//! Stream capture, and the points in a stream that events stand for.
//!
//! A graph is its nodes in the order of capture, which respects every dependency between them.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use crate::cuda::status::*;
use crate::engine::{Engine, Flavor, Mark, StreamId};
use crate::ffi::{Failure, Result, Status, ensure, new_handle};
use crate::memory::Address;
use crate::task::Task;

pub const GLOBAL: u32 = 0;
pub const RELAXED: u32 = 2;

thread_local! {
    /// What `cuThreadExchangeStreamCaptureMode` has set.
    pub static THREAD_MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

/// For each stream of a capture, its last task that comes before some point.
type Clock = BTreeMap<StreamId, usize>;

/// Where an event was recorded.
#[derive(Clone)]
pub enum Point {
    Queued(Mark),
    Captured { id: usize, clock: Clock },
}

/// What a graph keeps until it is destroyed and has run.
pub type Kept = Arc<dyn Send + Sync>;

#[derive(Clone)]
pub enum Node {
    Task(Task),
    /// Each replay waits for the event, or records it.
    Wait(usize),
    Record(usize),
}

pub struct Capture {
    pub id: usize,
    pub invalidated: bool,
    /// Memory allocated during the capture.
    pub allocations: Vec<Address>,
    pub kept: Vec<Kept>,
    origin: StreamId,
    mode: u32,
    thread: ThreadId,
    members: BTreeMap<StreamId, Clock>,
    pub nodes: Vec<Node>,
    /// The handle of the last node, where a caller can read it.
    pub last: Box<usize>,
}

impl Capture {
    fn invalidate<T>(&mut self, status: Status, why: &str) -> Result<T> {
        self.invalidated = true;
        Err(Failure::new(status, why))
    }

    fn clock(&mut self, stream: StreamId) -> Result<&mut Clock> {
        ensure!(
            !self.invalidated,
            STREAM_CAPTURE_INVALIDATED,
            "an earlier error spoilt this capture"
        );
        Ok(self.members.entry(stream).or_default())
    }
}

pub struct Captures(Vec<Capture>);

impl Captures {
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    pub fn of(&mut self, stream: StreamId) -> Option<&mut Capture> {
        self.0
            .iter_mut()
            .find(|capture| capture.members.contains_key(&stream))
    }

    pub fn add(&mut self, stream: StreamId, node: Node) -> Result {
        let capture = self
            .of(stream)
            .expect("the caller saw the stream capturing");
        let position = capture.nodes.len();
        capture.clock(stream)?.insert(stream, position);
        capture.nodes.push(node);
        *capture.last = position + 1;
        Ok(())
    }

    /// Called by what CUDA deems unsafe during a capture: allocations, waits and queries.
    pub fn forbid_unsafe_call(&mut self) -> Result {
        let (mode, me) = (THREAD_MODE.get(), thread::current().id());
        let disturbed = self
            .0
            .iter_mut()
            .find(|capture| match capture.thread == me {
                true => capture.mode != RELAXED && mode != RELAXED,
                false => capture.mode == GLOBAL && mode == GLOBAL,
            });
        disturbed.map_or(Ok(()), |capture| {
            capture.invalidate(
                STREAM_CAPTURE_UNSUPPORTED,
                "not allowed during a stream capture",
            )
        })
    }

    /// The mark that the host can wait for or ask about.
    pub fn mark(&mut self, point: &Point) -> Result<Mark> {
        match point {
            Point::Queued(mark) => Ok(*mark),
            Point::Captured { id, .. } => self
                .open(*id)?
                .invalidate(CAPTURED_EVENT, "the event was last recorded in a capture"),
        }
    }

    pub fn open(&mut self, id: usize) -> Result<&mut Capture> {
        let capture = self.0.iter_mut().find(|capture| capture.id == id);
        capture.ok_or_else(|| {
            Failure::new(
                INVALID_VALUE,
                "the event was last recorded in a capture that has ended",
            )
        })
    }
}

impl Engine {
    /// Fails for the legacy stream while a stream that it is ordered against is capturing.
    pub fn is_capturing(&mut self, id: StreamId) -> Result<bool> {
        let this = self.stream(id)?;
        let mut members = self
            .captures
            .0
            .iter()
            .flat_map(|capture| capture.members.keys());
        let entangled = this.flavor == Flavor::Legacy
            && members.any(|&member| {
                self.stream(member).is_ok_and(|other| {
                    other.flavor == Flavor::Blocking && other.context == this.context
                })
            });
        ensure!(
            !entangled,
            STREAM_CAPTURE_IMPLICIT,
            "the legacy stream would depend on a capturing stream"
        );
        Ok(self.captures.of(id).is_some())
    }

    /// What the host waits for when it waits for the stream.
    pub fn awaitable_ends(&mut self, id: StreamId) -> Result<Vec<Mark>> {
        match self.captures.of(id) {
            Some(capture) => {
                capture.invalidate(STREAM_CAPTURE_UNSUPPORTED, "the stream is capturing")
            }
            None => self.stream_ends(id),
        }
    }

    pub fn begin_capture(&mut self, origin: StreamId, mode: u32) -> Result {
        ensure!(
            self.stream(origin)?.flavor != Flavor::Legacy,
            STREAM_CAPTURE_UNSUPPORTED,
            "the legacy stream cannot be captured"
        );
        ensure!(
            !self.is_capturing(origin)?,
            ILLEGAL_STATE,
            "the stream is already capturing"
        );
        self.captures.0.push(Capture {
            id: new_handle(),
            invalidated: false,
            allocations: Vec::new(),
            kept: Vec::new(),
            origin,
            mode,
            thread: thread::current().id(),
            members: [(origin, Clock::new())].into(),
            nodes: Vec::new(),
            last: Box::new(0),
        });
        Ok(())
    }

    pub fn end_capture(&mut self, origin: StreamId) -> Result<Vec<Node>> {
        let mut captures = self.captures.0.iter();
        let Some(index) = captures.position(|capture| capture.origin == origin) else {
            return Err(Failure::new(
                ILLEGAL_STATE,
                "no capture began on this stream",
            ));
        };
        let mut capture = self.captures.0.remove(index);
        ensure!(
            capture.mode == RELAXED || capture.thread == thread::current().id(),
            STREAM_CAPTURE_WRONG_THREAD,
            "another thread began this capture"
        );
        let joined = capture.clock(origin)?.clone();
        ensure!(
            capture
                .members
                .iter()
                .all(|(id, clock)| joined.get(id) == clock.get(id)),
            STREAM_CAPTURE_UNJOINED,
            "a stream that joined the capture has work that the first stream never waited for"
        );
        if !capture.kept.is_empty() {
            let end = Task::immediate("the end of a graph", move || {
                let _held_by_graph = &capture.kept;
                Ok(())
            });
            capture.nodes.push(Node::Task(end));
        }
        Ok(capture.nodes)
    }

    /// The point after the stream's present work, and after `task` if it is not capturing.
    pub fn record(&mut self, id: StreamId, task: Option<Task>) -> Result<Point> {
        self.is_capturing(id)?;
        match self.captures.of(id) {
            Some(capture) => Ok(Point::Captured {
                id: capture.id,
                clock: capture.clock(id)?.clone(),
            }),
            None => self.enqueue(id, Vec::new(), task).map(Point::Queued),
        }
    }

    /// Makes the stream's later work wait for `point`. A captured point draws it into the capture.
    pub fn follow(&mut self, stream: StreamId, point: &Point) -> Result {
        self.is_capturing(stream)?;
        match (point, self.captures.of(stream)) {
            (Point::Queued(mark), None) => self.enqueue(stream, vec![*mark], None).map(drop),
            (Point::Queued(_), Some(capture)) => capture.invalidate(
                STREAM_CAPTURE_ISOLATION,
                "a capturing stream cannot wait for an event recorded outside the capture",
            ),
            (Point::Captured { id, .. }, Some(capture)) if capture.id != *id => {
                capture.invalidate(STREAM_CAPTURE_MERGE, "the event belongs to another capture")
            }
            (Point::Captured { id, clock }, _) => {
                let legacy = self.stream(stream)?.flavor == Flavor::Legacy;
                let capture = self.captures.open(*id)?;
                if legacy {
                    return capture.invalidate(
                        STREAM_CAPTURE_IMPLICIT,
                        "the legacy stream cannot join a capture",
                    );
                }
                let mine = capture.clock(stream)?;
                for (&member, &position) in clock {
                    let known = mine.entry(member).or_default();
                    *known = position.max(*known);
                }
                Ok(())
            }
        }
    }

    /// Makes `stream` wait for the present work of `other`.
    pub fn join(&mut self, stream: StreamId, other: StreamId) -> Result {
        let point = self.record(other, None)?;
        self.follow(stream, &point)
    }
}
