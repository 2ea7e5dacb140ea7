//! Events.

use std::ffi::c_uint;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use super::status::{ILLEGAL_STATE, INVALID_HANDLE, NOT_READY};
use super::{call, context, stream};
use crate::capture::{Node, Point};
use crate::engine::{self, ContextId, Mark, StreamId};
use crate::ffi::{Failure, Handles, Out, Result, Status, ensure, lock};
use crate::task::Task;

const DISABLE_TIMING: c_uint = 2;
const WAIT_EXTERNAL: c_uint = 1;

#[derive(Clone)]
struct Record {
    point: Point,
    time: Arc<OnceLock<Instant>>,
}

struct Event {
    context: ContextId,
    timed: bool,
    last: Mutex<Option<Record>>,
}

static EVENTS: Handles<Arc<Event>> = Handles::new("event", INVALID_HANDLE);

impl Event {
    fn last(&self) -> Option<Record> {
        lock(&self.last).clone()
    }

    /// Empty for an event that was never recorded, which counts as complete.
    fn marks(&self) -> Result<Vec<Mark>> {
        let last = self.last();
        let captures = &mut engine::lock().captures;
        let mark = last
            .map(|record| captures.mark(&record.point))
            .transpose()?;
        captures.forbid_unsafe_call()?;
        Ok(mark.into_iter().collect())
    }

    fn time(&self) -> Result<Instant> {
        let record = self.last().filter(|_| self.timed);
        let record = record.ok_or(Failure::new(
            INVALID_HANDLE,
            "the event is untimed or was never recorded",
        ))?;
        record.time.get().copied().ok_or(Failure::quiet(NOT_READY))
    }
}

pub fn record(event: usize, stream: StreamId) -> Result {
    let event = EVENTS.get(event)?;
    let time = Arc::new(OnceLock::new());
    let stamp = event.timed.then(|| {
        let time = time.clone();
        Task::immediate("cuEventRecord", move || {
            time.get_or_init(Instant::now);
            Ok(())
        })
    });
    let mut engine = engine::lock();
    ensure!(
        engine.stream(stream)?.context == event.context,
        INVALID_HANDLE,
        "the event and the stream belong to different contexts"
    );
    let point = engine.record(stream, stamp)?;
    *lock(&event.last) = Some(Record { point, time });
    Ok(())
}

pub fn wait(event: usize, stream: StreamId) -> Result {
    let last = EVENTS.get(event)?.last();
    last.map_or(Ok(()), |it| engine::lock().follow(stream, &it.point))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: Out<usize>, flags: c_uint) -> Status {
    call("cuEventCreate", || {
        event.set(EVENTS.insert(Arc::new(Event {
            context: context::current()?.id,
            timed: flags & DISABLE_TIMING == 0,
            last: Mutex::new(None),
        })))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: usize) -> Status {
    call("cuEventDestroy", || EVENTS.remove(event).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: usize, stream: stream::Handle) -> Status {
    call("cuEventRecord", || record(event, stream.resolve()?))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: stream::Handle, event: usize, flags: c_uint) -> Status {
    call("cuStreamWaitEvent", || {
        let stream = stream.resolve()?;
        if flags != WAIT_EXTERNAL {
            return wait(event, stream);
        }
        let mut engine = engine::lock();
        ensure!(
            engine.is_capturing(stream)?,
            ILLEGAL_STATE,
            "an external wait needs a capture"
        );
        engine.captures.add(stream, Node::Wait(event))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: usize) -> Status {
    call("cuEventQuery", || {
        let event = EVENTS.get(event)?;
        let marks = event.marks()?;
        engine::lock().query(event.context, &marks)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: usize) -> Status {
    call("cuEventSynchronize", || {
        let event = EVENTS.get(event)?;
        engine::wait(event.context, event.marks()?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime(milliseconds: Out<f32>, start: usize, end: usize) -> Status {
    call("cuEventElapsedTime", || {
        let (start, end) = (EVENTS.get(start)?.time()?, EVENTS.get(end)?.time()?);
        // Subtraction saturates, so one of the two terms is zero.
        milliseconds.set(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1000.0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime_v2(milliseconds: Out<f32>, start: usize, end: usize) -> Status {
    cuEventElapsedTime(milliseconds, start, end)
}
