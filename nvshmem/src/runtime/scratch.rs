//! Symmetric words through which single values travel. Streams do not share one, since they would
//! then have to wait for each other.

use std::sync::{Arc, Weak};

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUdeviceptr;
use gpucomm_buffer::stream::{Marker, StreamId};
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
    user: (Arc<CudaStream>, StreamId),
    /// The capture that has the word to itself, for as long as its graph exists.
    graph: Option<(u64, Weak<()>)>,
    end: Marker,
}

impl Scratch {
    pub fn new(address: CUdeviceptr) -> Self {
        Self {
            address,
            idle: Mutex::default(),
        }
    }

    /// Gives `work` a word for what it enqueues on `stream`, or captures there in `graph`.
    pub fn with_word<T>(
        &self,
        stream: &Arc<CudaStream>,
        graph: Option<(u64, Weak<()>)>,
        work: impl FnOnce(CUdeviceptr) -> Result<T>,
    ) -> Result<T> {
        let mut word = self.take(stream, graph)?;
        let outcome = work(word.address);
        if word.graph.is_none() {
            // SAFETY: the stream is borrowed, and in the world's context.
            unsafe { word.end.set(stream.cu_stream()) }?;
        }
        self.idle.lock().0.push(word);
        outcome
    }

    fn take(&self, stream: &Arc<CudaStream>, graph: Option<(u64, Weak<()>)>) -> Result<Word> {
        let (id, capture) = (
            StreamId::of(stream.cu_stream()),
            graph.as_ref().map(|it| it.0),
        );
        let user = (stream.clone(), id);
        let (idle, made) = &mut *self.idle.lock();
        let is_ours =
            |word: &Word| word.user.1 == id && word.graph.as_ref().map(|it| it.0) == capture;
        let is_free = |word: &Word| match &word.graph {
            Some((_, life)) => life.strong_count() == 0,
            // Asking about the event would spoil a capture.
            None => capture.is_none() && word.end.is_reached() == Ok(true),
        };
        if let Some(at) = idle
            .iter()
            .position(is_ours)
            .or_else(|| idle.iter().position(is_free))
        {
            return Ok(Word {
                user,
                graph,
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
        Ok(Word {
            address,
            user,
            graph,
            end,
        })
    }
}
