//! One word of GPU memory that the CPU can poll.

use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};
use std::{hint, thread};

use crate::library::refuse_fork;
use crate::{Element, Error, Mapping, Result};

/// A flag is for short waits. After this long, a wait gives the core to others between looks.
const SPIN: Duration = Duration::from_millis(1);
const POLL_INTERVAL: Duration = Duration::from_micros(50);

mod sealed {
    pub trait Sealed {}
    impl Sealed for u32 {}
    impl Sealed for u64 {}
}

/// `u32` or `u64`: a type that the CPU and the GPU each move in one access.
pub trait Word: Element + Into<u64> + sealed::Sealed {}
impl Word for u32 {}
impl Word for u64 {}

/// One word of GPU memory that the CPU can poll, without a lock or a system call.
///
/// The GPU sets it through the buffer that was mapped: by a copy, by an NVSHMEM signal, or in a
/// kernel, with `__threadfence_system()` between the data and the flag.
#[derive(Clone, Debug)]
pub struct Flag<T> {
    mapping: Mapping<T>,
    index: usize,
}

impl<T: Word> Mapping<T> {
    /// The element at `index` as a flag, which keeps the mapping alive.
    ///
    /// ```
    /// fn first(mapping: gdrcopy::Mapping<u64>) {
    ///     mapping.flag(0);
    /// }
    /// ```
    ///
    /// ```compile_fail,E0599
    /// fn first(mapping: gdrcopy::Mapping<f64>) {
    ///     mapping.flag(0);
    /// }
    /// ```
    pub fn flag(&self, index: usize) -> Result<Flag<T>> {
        self.address_of(index, 1)?;
        Ok(Flag {
            mapping: self.clone(),
            index,
        })
    }
}

impl<T: Word> Flag<T> {
    /// The value now. Later reads of the mapping are ordered after this one.
    #[inline]
    pub fn load(&self) -> Result<T> {
        refuse_fork()?;
        let word = self.mapping.address_of(self.index, 1)?.cast::<T>();
        // SAFETY: the word is in a live mapping of this process. It is aligned, as the buffer and
        // the pages are. It is device memory, so the read is volatile, and any bits are a `T`.
        let value = unsafe { word.read_volatile() };
        fence(Ordering::SeqCst);
        Ok(value)
    }

    /// Sets the flag, after every earlier [`Mapping::write`].
    pub fn store(&self, value: T) -> Result<()> {
        // The library ends each copy with the fence that this kind of mapping needs.
        self.mapping.write(self.index, &[value])
    }

    /// Blocks until `done` accepts the value, and returns that value.
    pub fn wait_until(&self, timeout: Duration, mut done: impl FnMut(T) -> bool) -> Result<T> {
        let start = Instant::now();
        loop {
            // The clock is read first, so that a thread that was held up still gets a last look.
            let waited = start.elapsed();
            let value = self.load()?;
            if done(value) {
                return Ok(value);
            }
            if waited >= timeout {
                return Err(Error::Timeout {
                    waited: timeout,
                    last: value.into(),
                });
            }
            if waited < SPIN {
                hint::spin_loop()
            } else {
                thread::sleep(POLL_INTERVAL)
            }
        }
    }
}
