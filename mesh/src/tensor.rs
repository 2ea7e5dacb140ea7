//! Sending a tensor to a rank that does not know its shape.

use cudarc::driver::CudaSlice;
use nccl::{Buffer, Communicator, DataType, Dynamic, Element};

use crate::device::enter;
use crate::host::download;
use crate::{Error, Result};

const MOST_DIMENSIONS: usize = 16;

/// The type's name, the number of bytes, the number of dimensions, and their sizes.
type Header = [u64; 3 + MOST_DIMENSIONS];

/// Sends `tensor` and its `shape` to `peer`, which calls [`recv_tensor`]. Stream-ordered.
///
/// # Errors
///
/// Returns [`Error::Usage`] unless `shape` has at most 16 dimensions, and as many elements as the
/// tensor. It also fails as [`Communicator::send`] does.
pub fn send_tensor<T: Element>(
    comm: &Communicator,
    tensor: &impl Buffer<Element = T>,
    shape: &[usize],
    peer: usize,
) -> Result<()> {
    let (stream, len) = (enter(comm)?, tensor.element_count());
    let elements = shape
        .iter()
        .try_fold(1usize, |all, &size| all.checked_mul(size));
    if elements != Some(len) || shape.len() > MOST_DIMENSIONS {
        let problem = format!(
            "the shape {shape:?} must have {len} elements, in at most {MOST_DIMENSIONS} dimensions"
        );
        return Err(Error::usage("send_tensor", problem));
    }
    // Once the header has gone the peer waits for the rest, so this must not be refused then.
    drop(tensor.lease(stream)?);
    let mut header: Header = [name_of(T::TYPE); 3 + MOST_DIMENSIONS];
    let sizes = [len * size_of::<T>(), shape.len()]
        .into_iter()
        .chain(shape.iter().copied());
    (header[1..].iter_mut().zip(sizes)).for_each(|(word, size)| *word = size as u64);
    // So small a copy does not wait for the stream.
    comm.send(&stream.clone_htod(&header)?, peer)?;
    Ok(comm.send(&Dynamic::new(tensor, DataType::U8)?, peer)?)
}

/// Receives a tensor and its shape from `peer`, which calls [`send_tensor`]. It blocks until the shape
/// has come, and the elements follow in the order of the stream.
///
/// # Errors
///
/// Returns [`Error::Usage`] if the peer has sent another type than `T`. That tensor is then dropped,
/// and the communicator stays usable. It also fails as [`Communicator::recv`] does.
///
/// # Examples
///
/// ```no_run
/// # fn example(pipeline: &nccl::Communicator) -> gpucomm_mesh::Result<()> {
/// if pipeline.rank() == 0 {
///     let activations = pipeline.stream().alloc_zeros::<f32>(7 * 512)?;
///     gpucomm_mesh::send_tensor(pipeline, &activations, &[7, 512], 1)?;
/// } else {
///     let (activations, shape) = gpucomm_mesh::recv_tensor::<f32>(pipeline, 0)?;
///     assert_eq!(shape, [7, 512]);
/// }
/// # Ok(()) }
/// ```
pub fn recv_tensor<T: Element>(
    comm: &Communicator,
    peer: usize,
) -> Result<(CudaSlice<T>, Vec<usize>)> {
    let stream = enter(comm)?;
    let mut header = stream.alloc_zeros::<u64>(size_of::<Header>() / 8)?;
    comm.recv(&mut header, peer)?;
    let header = download(comm, &header)?;
    let (name, bytes, dimensions) = (header[0], header[1] as usize, header[2] as usize);
    if name != name_of(T::TYPE) {
        comm.recv(&mut stream.alloc_zeros::<u8>(bytes)?, peer)?;
        let sent = String::from_utf8_lossy(&name.to_le_bytes()).replace('\0', "");
        let problem = format!("rank {peer} has sent {sent}, not {}; ask for that", T::TYPE);
        return Err(Error::usage("recv_tensor", problem));
    }
    let mut tensor = stream.alloc_zeros::<T>(bytes / size_of::<T>())?;
    comm.recv(&mut Dynamic::new(&mut tensor, DataType::U8)?, peer)?;
    let shape = header[3..]
        .iter()
        .take(dimensions)
        .map(|&size| size as usize);
    Ok((tensor, shape.collect()))
}

/// No type's name is longer than a word.
fn name_of(data_type: DataType) -> u64 {
    (data_type.name().bytes().rev()).fold(0, |word, byte| word << 8 | u64::from(byte))
}
