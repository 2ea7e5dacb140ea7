//! Why a buffer cannot be used.

use cudarc::driver::DriverError;

use crate::DataType;

/// Why a buffer cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The buffer belongs to another CUDA context than the stream.
    #[error(
        "the buffer belongs to a context on GPU {buffer} and the stream to another on GPU \
         {stream}; allocate the buffer in the stream's context"
    )]
    #[non_exhaustive]
    WrongDevice {
        /// The ordinal of the buffer's GPU.
        buffer: usize,
        /// The ordinal of the stream's GPU.
        stream: usize,
    },

    /// A range does not lie within the buffer.
    #[error(
        "the range {start}..{end} does not fit a buffer of {len} elements; use one within 0..{len}"
    )]
    #[non_exhaustive]
    OutOfRange {
        /// The first element asked for.
        start: usize,
        /// The element after the last one asked for.
        end: usize,
        /// The buffer's length.
        len: usize,
    },

    /// A buffer's bytes cannot be read as another type.
    #[error(
        "the buffer does not hold whole, aligned {data_type} elements; its address and its size \
         ({bytes} bytes) must be multiples of {}", data_type.size()
    )]
    #[non_exhaustive]
    Misaligned {
        /// The buffer's size.
        bytes: usize,
        /// The type asked for.
        data_type: DataType,
    },

    /// A stream is being captured, and the call cannot be a part of that graph.
    #[error(
        "a stream is being captured in a graph, which cannot hold this call; make it before the \
         capture begins or after it has ended"
    )]
    Capturing,

    /// The operation would be captured in a graph that cannot keep the buffer alive.
    #[error(
        "the stream is being captured in a graph that cannot keep a cudarc slice alive; use \
         `Shared::new(slice)`, or turn cudarc's event tracking off and call `allow_slices_in_graphs`"
    )]
    NotCounted,

    /// A [`Lent`](crate::Lent) buffer was given to an operation on another stream.
    #[error("the buffer is lent to a side stream; use it on the stream that came with it")]
    Lent,

    /// The buffer is a tensor of some buckets that are being reduced.
    #[error(
        "the tensor is ready, and its bucket is being reduced; use it before `ready` or `pack`, or \
         after `finish`"
    )]
    Reducing,

    /// The CUDA driver refused a call.
    #[error("CUDA failed while ordering a buffer's streams: {0}")]
    Cuda(#[from] DriverError),
}
