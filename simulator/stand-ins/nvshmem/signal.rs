//! Signals, and waits on symmetric memory.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering};

use super::rma::{Direction, Transfer, transfer_task};
use super::{INVALID_VALUE, NOT_SUPPORTED, World, fatal};
use crate::cuda::stream::Handle;
use crate::doorbell;
use crate::ffi::{Result, ensure};
use crate::memory::{self, Address};
use crate::task::{self, Task};

const SET: c_int = 9;
const ADD: c_int = 10;

/// Gives the task that runs `transfer` and then changes the signal.
fn signal(
    name: &'static str,
    world: &World,
    transfer: Transfer,
    address: Address,
    value: u64,
    operator: c_int,
    pe: c_int,
) -> Result<Task> {
    ensure!(
        matches!(operator, SET | ADD),
        INVALID_VALUE,
        "{operator} is no signal operator"
    );
    let address = world.on_pe(address, size_of::<u64>(), pe)?;
    Ok(Task::immediate(name, move || {
        transfer.run()?;
        memory::word(address, |word: &AtomicU64| match operator {
            SET => word.swap(value, Ordering::SeqCst),
            _ => word.fetch_add(value, Ordering::SeqCst),
        })?;
        doorbell::ring();
        Ok(())
    }))
}

#[unsafe(no_mangle)]
extern "C" fn nvshmemx_signal_op_on_stream(
    address: Address,
    value: u64,
    operator: c_int,
    pe: c_int,
    stream: Handle,
) {
    const NAME: &str = "nvshmemx_signal_op_on_stream";
    fatal(NAME, |world| {
        if operator == SET && !world.is_remote(pe as usize) {
            super::rma::refuse_capture(stream)?;
        }
        world.submit(
            stream,
            signal(
                NAME,
                &world,
                Transfer::default(),
                address,
                value,
                operator,
                pe,
            )?,
        )
    });
}

/// The target may wait for the signal with no quiet at the source, so neither form is put off. But
/// over a network, the non-blocking one has no fence between the data and the signal.
macro_rules! put_with_signal {
    ($($name:ident $has_fence:literal)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(
            target: Address, source: Address, len: usize,
            address: Address, value: u64, operator: c_int, pe: c_int, stream: Handle,
        ) {
            let name = stringify!($name);
            fatal(name, |world| {
                let put = Transfer::new(&world, Direction::Put, target, source, len, pe)?;
                if !$has_fence && world.is_remote(pe as usize) {
                    let task = signal(name, &world, Transfer::default(), address, value, operator, pe)?;
                    world.submit(stream, task)?;
                    return world.submit(stream, transfer_task(name, world.clone(), put, false));
                }
                world.submit(stream, signal(name, &world, put, address, value, operator, pe)?)
            });
        }
    )*};
}

put_with_signal!(nvshmemx_putmem_signal_on_stream true nvshmemx_putmem_signal_nbi_on_stream false);

/// What the elements are compared with.
#[derive(Clone, Copy)]
enum Against<T> {
    Value(T),
    /// One value for each element, in device memory.
    Each(Address),
}

struct Wait<T, const N: usize> {
    address: Address,
    count: usize,
    comparison: c_int,
    against: Against<T>,
    decode: fn([u8; N]) -> T,
}

impl<T: Copy + Ord + Send + Sync + 'static, const N: usize> Wait<T, N> {
    fn read(&self, address: Address) -> Result<Vec<T>> {
        let bytes = memory::read(address, self.count * N)?;
        Ok(bytes
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(self.decode)
            .collect())
    }

    fn holds(&self) -> Result<bool> {
        let wanted = match self.against {
            Against::Value(value) => vec![value; self.count],
            Against::Each(address) => self.read(address)?,
        };
        let test = [T::eq, T::ne, T::gt, T::le, T::lt, T::ge][self.comparison as usize];
        let holds = self
            .read(self.address)?
            .iter()
            .zip(&wanted)
            .all(|(a, b)| test(a, b));
        // What was written before the signal must be seen after it.
        std::sync::atomic::fence(Ordering::SeqCst);
        Ok(holds)
    }

    fn submit(self, name: &'static str, excluded: Address, stream: Handle) {
        fatal(name, |world| {
            world.require_own_gpu()?;
            ensure!(
                excluded == 0,
                NOT_SUPPORTED,
                "the status array is not simulated"
            );
            ensure!(
                (0..6).contains(&self.comparison),
                INVALID_VALUE,
                "{} is no comparison",
                self.comparison
            );
            if self.count > 0 {
                world.describe(self.address, self.count.saturating_mul(N))?;
            }
            let this = std::sync::Arc::new(self);
            let task = Task::new(name, move || {
                let this = this.clone();
                task::until(move || this.holds().map(|holds| holds.then_some(())).transpose())
            });
            world.submit(stream, task)
        });
    }
}

#[unsafe(no_mangle)]
extern "C" fn nvshmemx_signal_wait_until_on_stream(
    address: Address,
    comparison: c_int,
    value: u64,
    stream: Handle,
) {
    let wait = Wait {
        address,
        count: 1,
        comparison,
        against: Against::Value(value),
        decode: u64::from_ne_bytes,
    };
    wait.submit("nvshmemx_signal_wait_until_on_stream", 0, stream);
}

macro_rules! waits {
    ($($c:ident $type:ty,)*) => {$(
        waits!(@one $c "_wait_until_all_on_stream" $type, Value($type));
        waits!(@one $c "_wait_until_all_vector_on_stream" $type, Each(Address));
    )*};
    (@one $c:ident $suffix:literal $type:ty, $against:ident($argument:ty)) => {
        const _: () = {
            #[unsafe(export_name = concat!("nvshmemx_", stringify!($c), $suffix))]
            extern "C" fn wait(
                address: Address, count: usize, excluded: Address,
                comparison: c_int, against: $argument, stream: Handle,
            ) {
                let (against, decode) = (Against::$against(against), <$type>::from_ne_bytes);
                let name = concat!("nvshmemx_", stringify!($c), $suffix);
                Wait { address, count, comparison, against, decode }.submit(name, excluded, stream);
            }
        };
    };
}

waits! {
    short i16, ushort u16, int32 i32, uint32 u32, int64 i64, uint64 u64,
}
