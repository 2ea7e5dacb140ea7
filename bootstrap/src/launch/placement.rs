//! A process's place in its job and on its host.

use super::Launcher;
use crate::{Error, Result};

/// What the launcher's variables say about this process, before any connection is made.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// The innermost launcher.
    pub launcher: Launcher,
    /// This process's number.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// This process's number on its host, if the variables tell.
    pub local_rank: Option<usize>,
    /// The number of ranks on this host, if the variables tell.
    pub local_size: Option<usize>,
    /// The host of rank 0, if the variables tell.
    pub root_host: Option<String>,
}

/// A value with the name of the variable that it came from.
type Named<T> = (&'static str, T);

impl Placement {
    pub(crate) fn new(launcher: Launcher, rank: Named<usize>, size: Named<usize>) -> Result<Self> {
        check_size(size.0, size.1)?;
        check_below(rank, size)?;
        let (rank, size, alone) = (rank.1, size.1, size.1 == 1);
        let (local_rank, local_size) = (alone.then_some(0), alone.then_some(1));
        Ok(Self {
            launcher,
            rank,
            size,
            local_rank,
            local_size,
            root_host: None,
        })
    }

    pub(crate) fn on_host(
        self,
        rank: Named<Option<usize>>,
        size: Named<Option<usize>>,
    ) -> Result<Self> {
        if let Some(local_size) = size.1 {
            check_size(size.0, local_size)?;
        }
        if let Some(local_rank) = rank.1 {
            let limit = size
                .1
                .map_or(("the limit", MOST_RANKS), |limit| (size.0, limit));
            check_below((rank.0, local_rank), limit)?;
        }
        Ok(Self {
            local_rank: rank.1.or(self.local_rank),
            local_size: size.1.or(self.local_size),
            ..self
        })
    }

    pub(super) fn is_on_one_host(&self) -> bool {
        self.local_size == Some(self.size)
    }
}

fn check_below((name, rank): Named<usize>, (size_name, size): Named<usize>) -> Result<()> {
    match rank < size {
        true => Ok(()),
        false => Err(Error::setting(
            name,
            format!("{rank} must be below {size_name}, which is {size}"),
        )),
    }
}

/// Far beyond any cluster. It keeps a wrong variable from exhausting memory.
const MOST_RANKS: usize = 1 << 20;

pub(crate) fn check_size(name: &'static str, size: usize) -> Result<()> {
    match size {
        1..=MOST_RANKS => Ok(()),
        _ => Err(Error::setting(
            name,
            format!("a job has 1 to {MOST_RANKS} ranks, not {size}"),
        )),
    }
}
