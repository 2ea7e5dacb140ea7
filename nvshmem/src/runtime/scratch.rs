//! Symmetric words through which single values travel. Streams do not share one, since they would
//! then have to wait for each other.

use std::sync::Arc;
use std::thread::{self, ThreadId};

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUdeviceptr;
use gpucomm_buffer::stream::{Marker, is_same};
use parking_lot::Mutex;

use super::MIN_ALIGN;
use crate::{Error, Result};

const WORDS: u64 = MIN_ALIGN / 8;

#[derive(Debug)]
pub(crate) struct Scratch {
    /// The first block of the heap, which holds the words. Each other block is equally far from it
    /// on every PE.
    pub address: CUdeviceptr,
    /// The words that have been used, and that no call has now; and how many have been used.
    idle: Mutex<(Vec<Word>, u64)>,
}

#[derive(Debug)]
struct Word {
    address: CUdeviceptr,
    /// Where it was used last, and the end of that use.
    user: (Arc<CudaStream>, ThreadId),
    end: Marker,
}

impl Scratch {
    pub fn new(address: CUdeviceptr) -> Self {
        Self {
            address,
            idle: Mutex::default(),
        }
    }

    /// Gives `work` a word for what it enqueues on `stream`.
    pub fn with_word<T>(
        &self,
        stream: &Arc<CudaStream>,
        work: impl FnOnce(CUdeviceptr) -> Result<T>,
    ) -> Result<T> {
        let mut word = self.take(stream)?;
        let outcome = work(word.address);
        // SAFETY: the stream is borrowed, and in the world's context.
        unsafe { word.end.set(stream.cu_stream()) }?;
        self.idle.lock().0.push(word);
        outcome
    }

    fn take(&self, stream: &Arc<CudaStream>) -> Result<Word> {
        let (raw, thread) = (stream.cu_stream(), thread::current().id());
        let (idle, made) = &mut *self.idle.lock();
        let is_ours = |Word { user, .. }: &Word| {
            user.0.cu_stream() == raw && (is_same(raw, raw) || user.1 == thread)
        };
        let is_free = |word: &Word| word.end.is_reached() == Ok(true);
        let user = (stream.clone(), thread);
        if let Some(at) = idle
            .iter()
            .position(is_ours)
            .or_else(|| idle.iter().position(is_free))
        {
            return Ok(Word {
                user,
                ..idle.swap_remove(at)
            });
        }
        if *made == WORDS {
            let problem =
                format!("{WORDS} streams have one in flight; synchronize one of them first");
            return Err(Error::invalid("a transfer of a single value", problem));
        }
        let (address, end) = (self.address + 8 * *made, Marker::new(stream.context())?);
        *made += 1;
        Ok(Word { address, user, end })
    }
}
