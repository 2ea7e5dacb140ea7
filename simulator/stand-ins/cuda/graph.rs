//! Graphs made by stream capture.

use std::ffi::c_uint;
use std::sync::Arc;

use super::host_function::{self, HostFunction};
use super::status::INVALID_VALUE;
use super::{call, event, stream};
use crate::capture::{Node, RELAXED, THREAD_MODE};
use crate::engine;
use crate::ffi::{Handles, Out, Result, Status, ensure};

static GRAPHS: Handles<Arc<[Node]>> = Handles::new("graph", INVALID_VALUE);
static EXECUTABLES: Handles<Arc<[Node]>> = Handles::new("executable graph", INVALID_VALUE);
static OBJECTS: Handles<Arc<UserObject>> = Handles::new("user object", INVALID_VALUE);

/// A destructor, and its argument. Only one reference is simulated, which a capture can take over.
struct UserObject(HostFunction, usize);

impl Drop for UserObject {
    fn drop(&mut self) {
        host_function::start(self.0, self.1);
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuUserObjectCreate(
    object: Out<usize>,
    argument: usize,
    destructor: HostFunction,
    references: c_uint,
    _flags: c_uint,
) -> Status {
    call("cuUserObjectCreate", || {
        ensure!(
            references == 1,
            INVALID_VALUE,
            "only one reference is simulated"
        );
        object.set(OBJECTS.insert(Arc::new(UserObject(destructor, argument))))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuUserObjectRelease(object: usize, _count: c_uint) -> Status {
    call("cuUserObjectRelease", || OBJECTS.remove(object).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphRetainUserObject(
    graph: usize,
    object: usize,
    count: c_uint,
    moves: c_uint,
) -> Status {
    call("cuGraphRetainUserObject", || {
        ensure!(
            (count, moves) == (1, 1),
            INVALID_VALUE,
            "only a move is simulated"
        );
        let mut engine = engine::lock();
        let capture = engine.captures.open(graph)?;
        OBJECTS
            .remove(object)
            .map(|object| capture.kept.push(object))
    })
}

/// During a capture, its graph has the capture's number.
#[unsafe(no_mangle)]
extern "C" fn cuStreamGetCaptureInfo_v2(
    stream: stream::Handle,
    status: Out<c_uint>,
    id: Out<usize>,
    graph: Out<usize>,
    last: Out<*const usize>,
    count: Out<usize>,
) -> Status {
    call("cuStreamGetCaptureInfo", || {
        let (state, number) = capture_of(stream)?;
        if number != 0 && last.address() != 0 {
            last.set(&raw const *engine::lock().captures.open(number)?.last)?;
            count.set(1)?;
        }
        status.set(state).and(id.set(number)).and(graph.set(number))
    })
}

/// The node has its event's number. It takes its place once it is given a dependency.
#[unsafe(no_mangle)]
extern "C" fn cuGraphAddEventRecordNode(
    node: Out<usize>,
    _graph: usize,
    _dependencies: usize,
    count: usize,
    event: usize,
) -> Status {
    call("cuGraphAddEventRecordNode", || {
        ensure!(count == 0, INVALID_VALUE, "only a root is simulated");
        node.set(event)
    })
}

/// Puts such a node after all that has been captured.
#[unsafe(no_mangle)]
extern "C" fn cuGraphAddDependencies(
    graph: usize,
    _from: &usize,
    to: &usize,
    count: usize,
) -> Status {
    call("cuGraphAddDependencies", || {
        ensure!(count == 1, INVALID_VALUE, "only one at a time is simulated");
        let mut engine = engine::lock();
        engine.captures.open(graph)?.nodes.push(Node::Record(*to));
        Ok(())
    })
}

/// The stream's `CUstreamCaptureStatus`, and the number of its capture.
fn capture_of(stream: stream::Handle) -> Result<(c_uint, usize)> {
    let (stream, mut engine) = (stream.resolve()?, engine::lock());
    engine.is_capturing(stream)?;
    let capture = engine.captures.of(stream);
    Ok(capture.map_or((0, 0), |it| (1 + c_uint::from(it.invalidated), it.id)))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: stream::Handle, mode: c_uint) -> Status {
    call("cuStreamBeginCapture", || {
        ensure!(mode <= RELAXED, INVALID_VALUE, "{mode} is no capture mode");
        let stream = stream.resolve()?;
        engine::lock().begin_capture(stream, mode)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: stream::Handle, graph: Out<usize>) -> Status {
    call("cuStreamEndCapture", || {
        graph.set(0)?;
        let stream = stream.resolve()?;
        let nodes = engine::lock().end_capture(stream)?;
        graph.set(GRAPHS.insert(nodes.into()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: stream::Handle, status: Out<c_uint>) -> Status {
    call("cuStreamIsCapturing", || status.set(capture_of(stream)?.0))
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: &mut c_uint) -> Status {
    call("cuThreadExchangeStreamCaptureMode", || {
        ensure!(*mode <= RELAXED, INVALID_VALUE, "{mode} is no capture mode");
        *mode = THREAD_MODE.replace(*mode);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(
    executable: Out<usize>,
    graph: usize,
    _flags: u64,
) -> Status {
    call("cuGraphInstantiateWithFlags", || {
        executable.set(EXECUTABLES.insert(GRAPHS.get(graph)?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphUpload(executable: usize, stream: stream::Handle) -> Status {
    call("cuGraphUpload", || {
        EXECUTABLES.get(executable).and(stream.resolve()).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(executable: usize, stream: stream::Handle) -> Status {
    call("cuGraphLaunch", || {
        let (nodes, stream) = (EXECUTABLES.get(executable)?, stream.resolve()?);
        nodes.iter().try_for_each(|node| match node {
            Node::Task(task) => engine::lock().submit(stream, task.clone()),
            Node::Wait(event) => event::wait(*event, stream),
            Node::Record(event) => event::record(*event, stream),
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(executable: usize) -> Status {
    call("cuGraphExecDestroy", || {
        EXECUTABLES.remove(executable).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: usize) -> Status {
    call("cuGraphDestroy", || GRAPHS.remove(graph).map(drop))
}
