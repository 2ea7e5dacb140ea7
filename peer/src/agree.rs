//! Small exchanges between the ranks. They go through NCCL, since a communicator may have no job.

use std::fmt::Display;

use nccl::{Communicator, Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

const MESSAGE_BYTES: usize = 1024;

/// What every rank has, or else why the first of them has nothing. All ranks get the same.
pub(crate) type Agreed<T> = Result<Result<T, String>>;

/// Every rank's `value`, which is small. It also waits for the work on the communicator's stream.
pub(crate) fn gather<T: Serialize + DeserializeOwned>(
    comm: &Communicator,
    value: &T,
) -> Result<Vec<T>> {
    let garbled = |_| {
        Error::usage(
            "Peer",
            "the ranks are in different calls; make them in one order",
        )
    };
    let (stream, mut message) = (comm.stream(), [0; MESSAGE_BYTES]);
    postcard::to_slice(value, &mut message).map_err(garbled)?;
    let mut all = stream.alloc_zeros::<u8>(MESSAGE_BYTES * comm.size())?;
    comm.all_gather(&stream.clone_htod(&message)?, &mut all)?;
    comm.synchronize()?;
    let all = stream.clone_dtoh(&all)?;
    let messages = all.chunks(MESSAGE_BYTES).map(postcard::from_bytes);
    messages.map(|it| it.map_err(garbled)).collect()
}

/// As [`gather`], for a value that a rank may have failed to get.
pub(crate) fn outcomes<T: Serialize + DeserializeOwned>(
    comm: &Communicator,
    outcome: Result<T, impl Display>,
) -> Agreed<Vec<T>> {
    let brief = |problem: String| String::from_iter(problem.chars().take(MESSAGE_BYTES / 5));
    let all = gather(comm, &outcome.map_err(|problem| brief(problem.to_string())))?;
    let name =
        |(rank, it): (usize, Result<T, String>)| it.map_err(|why| format!("on rank {rank}, {why}"));
    Ok(all.into_iter().enumerate().map(name).collect())
}

/// Gives each rank its own value, if all have one.
pub(crate) fn all_have<T>(comm: &Communicator, outcome: Result<T, String>) -> Agreed<T> {
    let agreed = outcomes(comm, outcome.as_ref().map(drop))?;
    Ok(agreed.and(outcome))
}
