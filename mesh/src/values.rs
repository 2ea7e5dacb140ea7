//! Any `serde` value, through a communicator.

use nccl::Communicator;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::host::{download, upload};
use crate::{Error, Result};

/// The first byte of a message says what follows.
const VALUE: u8 = 0;
const PROBLEM: u8 = 1;

/// Gives every rank the `value` of `root`, of any size. Other ranks may give `None`. Collective and
/// blocking.
///
/// # Errors
///
/// Returns [`Error::Usage`] if the root gives no value or cannot serialize it, or this rank cannot read
/// it as a `T`. It also fails as [`Communicator::broadcast`] does.
///
/// # Examples
///
/// ```no_run
/// # fn example(comm: &nccl::Communicator) -> gpucomm_mesh::Result<()> {
/// let request = (comm.rank() == 0).then(|| ("Once upon a time".to_owned(), 0.7f32));
/// let (prompt, temperature) = gpucomm_mesh::broadcast_value(comm, request.as_ref(), 0)?;
/// # Ok(()) }
/// ```
pub fn broadcast_value<T: Serialize + DeserializeOwned>(
    comm: &Communicator,
    value: Option<&T>,
    root: usize,
) -> Result<T> {
    let mut message = match value {
        _ if comm.rank() != root => Vec::new(),
        Some(value) => encode(value),
        None => problem("it is the root, and gave none"),
    };
    let mut len = upload(comm, &[message.len() as u64])?;
    comm.broadcast_in_place(&mut len, root)?;
    message.resize(download(comm, &len)?[0] as usize, 0);
    let mut bytes = upload(comm, &message)?;
    comm.broadcast_in_place(&mut bytes, root)?;
    decode("broadcast_value", root, &download(comm, &bytes)?)
}

/// Gives every rank the values of all, in rank order. They may have any sizes. Collective and blocking.
///
/// # Errors
///
/// Returns [`Error::Usage`] if a rank cannot serialize its value, or this rank cannot read one as a
/// `T`. It also fails as [`Communicator::all_gather`] does.
pub fn gather_values<T: Serialize + DeserializeOwned>(
    comm: &Communicator,
    value: &T,
) -> Result<Vec<T>> {
    let mut message = encode(value);
    let lengths = all_gather(comm, &[message.len() as u64])?;
    let longest = lengths.iter().fold(0, |most, &len| most.max(len as usize));
    message.resize(longest, 0);
    let all = all_gather(comm, &message)?;
    let messages = all.chunks(longest).zip(lengths).enumerate();
    messages
        .map(|(rank, (message, len))| decode("gather_values", rank, &message[..len as usize]))
        .collect()
}

fn all_gather<T: nccl::Element>(comm: &Communicator, own: &[T]) -> Result<Vec<T>> {
    let own = upload(comm, own)?;
    let mut all = comm.stream().alloc_zeros(own.len() * comm.size())?;
    comm.all_gather(&own, &mut all)?;
    Ok(download(comm, &all)?)
}

/// A rank that has nothing to send says why, or the others would wait for it.
fn problem(text: &str) -> Vec<u8> {
    [&[PROBLEM], text.as_bytes()].concat()
}

/// CBOR describes itself, which untagged enums and flattened structs need.
fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut message = vec![VALUE];
    match ciborium::into_writer(value, &mut message) {
        Ok(()) => message,
        Err(error) => problem(&format!("it cannot be serialized: {error}")),
    }
}

fn decode<T: DeserializeOwned>(operation: &'static str, rank: usize, message: &[u8]) -> Result<T> {
    let problem = match message {
        [VALUE, bytes @ ..] => {
            match ciborium::de::from_reader_with_buffer(bytes, &mut message.to_vec()) {
                Ok(value) => return Ok(value),
                Err(error) => format!("it is no {} ({error})", std::any::type_name::<T>()),
            }
        }
        _ => String::from_utf8_lossy(message.get(1..).unwrap_or_default()).into_owned(),
    };
    Err(Error::usage(
        operation,
        format!("the value of rank {rank} is missing: {problem}"),
    ))
}
