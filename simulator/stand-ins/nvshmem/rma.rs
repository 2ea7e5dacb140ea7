//! Put, get and quiet. A non-blocking transfer happens only when something completes it.

use std::ffi::c_int;
use std::sync::Arc;

use super::{INVALID_VALUE, NOT_SUPPORTED, World, fatal};
use crate::cuda::stream::Handle;
use crate::doorbell;
use crate::ffi::{Result, ensure, lock};
use crate::memory::{self, Address};
use crate::task::Task;

#[derive(Clone, Copy, Default)]
pub struct Transfer {
    target: Address,
    source: Address,
    len: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Put,
    Get,
}

impl Transfer {
    pub fn new(
        world: &World,
        direction: Direction,
        target: Address,
        source: Address,
        len: usize,
        pe: c_int,
    ) -> Result<Self> {
        if len == 0 {
            return Ok(Self::default());
        }
        let (target, source) = reach(world, direction, (target, len), (source, len), pe)?;
        Ok(Self {
            target,
            source,
            len,
        })
    }

    pub fn run(self) -> Result {
        memory::copy(self.target, self.source, self.len).map(|()| doorbell::ring())
    }
}

/// Checks both ranges, and gives the target's and the source's address in this process.
fn reach(
    world: &World,
    direction: Direction,
    target: (Address, usize),
    source: (Address, usize),
    pe: c_int,
) -> Result<(Address, Address)> {
    let (local, far) = if direction == Direction::Put {
        (source, target)
    } else {
        (target, source)
    };
    let far = world.on_pe(far.0, far.1, pe)?;
    world.check_local(local.0, local.1, pe)?;
    Ok(if direction == Direction::Put {
        (far, local.0)
    } else {
        (local.0, far)
    })
}

impl World {
    pub fn quiet(&self) -> Result {
        let outstanding = std::mem::take(&mut *lock(&self.outstanding));
        outstanding.into_iter().try_for_each(Transfer::run)
    }

    fn require_peer_access(&self, pe: c_int) -> Result {
        ensure!(
            !self.is_remote(pe as usize),
            NOT_SUPPORTED,
            "this call cannot reach a PE on another machine"
        );
        Ok(())
    }
}

pub fn transfer_task(
    name: &'static str,
    world: Arc<World>,
    transfer: Transfer,
    blocking: bool,
) -> Task {
    Task::immediate(name, move || {
        if blocking {
            return transfer.run();
        }
        lock(&world.outstanding).push(transfer);
        Ok(())
    })
}

macro_rules! contiguous {
    ($($name:ident $direction:ident $blocking:literal)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(target: Address, source: Address, len: usize, pe: c_int, stream: Handle) {
            let name = stringify!($name);
            fatal(name, |world| {
                let transfer = Transfer::new(&world, Direction::$direction, target, source, len, pe)?;
                world.submit(stream, transfer_task(name, world.clone(), transfer, $blocking))
            });
        }
    )*};
}

contiguous! {
    nvshmemx_putmem_on_stream Put true
    nvshmemx_getmem_on_stream Get true
    nvshmemx_putmem_nbi_on_stream Put false
    nvshmemx_getmem_nbi_on_stream Get false
}

/// Each side is an address, and a stride in elements.
fn strided(
    name: &'static str,
    direction: Direction,
    size: usize,
    sides: [(Address, isize); 2],
    count: usize,
    pe: c_int,
    stream: Handle,
) {
    fatal(name, |world| {
        world.require_peer_access(pe)?;
        ensure!(
            sides.iter().all(|side| side.1 > 0),
            INVALID_VALUE,
            "strides must be positive"
        );
        if count == 0 {
            return Ok(());
        }
        let [target_step, source_step] = sides.map(|side| size.saturating_mul(side.1 as usize));
        let span = |step: usize| step.saturating_mul(count - 1).saturating_add(size);
        let (target, source) = reach(
            &world,
            direction,
            (sides[0].0, span(target_step)),
            (sides[1].0, span(source_step)),
            pe,
        )?;
        let task = Task::immediate(name, move || {
            (0..count).try_for_each(|i| {
                memory::copy(target + i * target_step, source + i * source_step, size)
            })?;
            doorbell::ring();
            Ok(())
        });
        world.submit(stream, task)
    });
}

/// The library copies the value from its own stack, which a graph would read at each replay.
pub fn refuse_capture(stream: Handle) -> Result {
    let stream = stream.resolve()?;
    ensure!(
        !crate::engine::lock().is_capturing(stream)?,
        INVALID_VALUE,
        "a graph would keep the address of the value on the host's stack"
    );
    Ok(())
}

fn put_value(name: &'static str, target: Address, value: Vec<u8>, pe: c_int, stream: Handle) {
    fatal(name, |world| {
        world.require_peer_access(pe)?;
        refuse_capture(stream)?;
        let target = world.on_pe(target, value.len(), pe)?;
        world.submit(
            stream,
            Task::immediate(name, move || {
                memory::write(target, &value).map(|()| doorbell::ring())
            }),
        )
    });
}

macro_rules! sized {
    ($($type:ty: $value:ident $put:ident $get:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $value(target: Address, value: $type, pe: c_int, stream: Handle) {
            put_value(stringify!($value), target, value.to_ne_bytes().into(), pe, stream);
        }
        sized!(@strided $type, $put Put);
        sized!(@strided $type, $get Get);
    )*};
    (@strided $type:ty, $name:ident $direction:ident) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name(
            target: Address, source: Address, target_stride: isize, source_stride: isize,
            count: usize, pe: c_int, stream: Handle,
        ) {
            let sides = [(target, target_stride), (source, source_stride)];
            let size = size_of::<$type>();
            strided(stringify!($name), Direction::$direction, size, sides, count, pe, stream);
        }
    };
}

sized! {
    u8: nvshmemx_uint8_p_on_stream nvshmemx_iput8_on_stream nvshmemx_iget8_on_stream
    u16: nvshmemx_uint16_p_on_stream nvshmemx_iput16_on_stream nvshmemx_iget16_on_stream
    u32: nvshmemx_uint32_p_on_stream nvshmemx_iput32_on_stream nvshmemx_iget32_on_stream
    u64: nvshmemx_uint64_p_on_stream nvshmemx_iput64_on_stream nvshmemx_iget64_on_stream
}

#[unsafe(no_mangle)]
extern "C" fn nvshmemx_quiet_on_stream(stream: Handle) {
    const NAME: &str = "nvshmemx_quiet_on_stream";
    fatal(NAME, |world| {
        world
            .clone()
            .submit(stream, Task::immediate(NAME, move || world.quiet()))
    });
}
