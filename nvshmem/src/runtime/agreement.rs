//! Steps in which all PEs learn the same facts, so that all of them go on or none does.

pub(crate) use gpucomm_bootstrap::backend::Value;
use gpucomm_bootstrap::backend::{Channel, by_majority};

use crate::{Error, Result};

/// Gives each member of `channel` the values of all, or an error if any member has one.
pub(crate) fn exchange<T: Value>(
    channel: &Channel,
    label: &'static str,
    mine: Result<T>,
) -> Result<Vec<T>> {
    let own_error = mine.as_ref().err().cloned();
    let all = channel.exchange(label, &mine.map_err(|error| error.to_string()));
    own_error.map_or(Ok(()), Err)?;
    let value_of = |(member, theirs): (usize, Result<T, String>)| {
        let rank = channel.job_rank(member)?;
        theirs.map_err(|message| Error::Peer { rank, message })
    };
    all?.into_iter().enumerate().map(value_of).collect()
}

/// Fails unless all `requests` are equal, naming a rank that differs from the majority.
pub(crate) fn unanimous<R: Ord>(
    operation: &'static str,
    ranks: &[usize],
    requests: impl IntoIterator<Item = R>,
    describe: impl Fn(&R) -> String,
) -> Result<()> {
    match &by_majority(ranks.iter().copied().zip(requests))[..] {
        [(usual, majority), (odd, minority), ..] => Err(Error::Mismatch {
            operation,
            rank: minority[0],
            theirs: describe(odd),
            other: majority[0],
            expected: describe(usual),
        }),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn culprit(requests: &[u64]) -> Option<usize> {
        unanimous("alloc", &[10, 11, 12], requests, |size| size.to_string())
            .err()?
            .culprit()
    }

    #[test]
    fn the_rank_that_differs_from_the_majority_is_named() {
        assert_eq!(culprit(&[8, 8, 8]), None);
        assert_eq!(culprit(&[4, 8, 8]), Some(10));
        assert_eq!(culprit(&[8, 8, 4]), Some(12));
    }

    #[test]
    fn a_tie_names_the_higher_rank() {
        assert_eq!(culprit(&[8, 4]), Some(11));
    }
}
