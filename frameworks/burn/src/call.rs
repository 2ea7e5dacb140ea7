//! Comparing the ranks' arguments before any tensor moves.
//!
//! A communicator compares only counts and types, and a difference fails it. The ranks first compare
//! descriptions here, so that an error can name a shape or a parameter.

use std::fmt::Display;
use std::hash::{DefaultHasher, Hash, Hasher};

use gpucomm_mesh::host;
use nccl::Communicator;

use crate::{Error, Result};

/// One rank's description of a call.
pub(crate) struct Call {
    operation: &'static str,
    /// What must be the same on all ranks, in words that can follow "rank 0 has".
    arguments: Vec<String>,
    /// The first reason why this rank cannot make the call, with the remedy.
    refusal: Option<String>,
}

impl Call {
    pub(crate) fn new(operation: &'static str) -> Self {
        Self {
            operation,
            arguments: vec![format!("called `{operation}`")],
            refusal: None,
        }
    }

    pub(crate) fn argument(&mut self, description: impl Display) -> &mut Self {
        self.arguments.push(description.to_string());
        self
    }

    pub(crate) fn refuse(&mut self, problem: impl Display) {
        self.refusal.get_or_insert_with(|| problem.to_string());
    }

    /// Returns `Ok` on all ranks or on none. Collective and blocking.
    pub(crate) fn agree(&self, comm: &Communicator) -> Result<()> {
        let (operation, own) = (self.operation, (&self.arguments, &self.refusal));
        let mut hasher = DefaultHasher::new();
        own.hash(&mut hasher);
        let digest = hasher.finish();
        // The greatest digest, and the complement of the least.
        let extremes = host::reduce(comm, &[digest, !digest], nccl::Max)?;
        let problem = if extremes[0] == !extremes[1] {
            self.refusal.clone()
        } else {
            let own = (self.arguments.clone(), self.refusal.clone());
            let all = gpucomm_mesh::gather_values(comm, &own)
                .map_err(|error| Error::from_mesh(operation, error))?;
            let (arguments, refusals): (Vec<_>, Vec<_>) = all.into_iter().unzip();
            first_difference(&arguments).or_else(|| first_refusal(refusals))
        };
        problem.map_or(Ok(()), |problem| Err(Error::Usage { operation, problem }))
    }
}

fn first_difference(ranks: &[Vec<String>]) -> Option<String> {
    let first = ranks.first()?;
    let (rank, other) = ranks.iter().enumerate().find(|(_, it)| *it != first)?;
    let same = first.iter().zip(other).take_while(|(a, b)| a == b).count();
    let [first, other] = [first, other].map(|it| it.get(same).map_or("nothing more", |it| it));
    Some(format!(
        "rank 0 has {first} where rank {rank} has {other}; make the same call on every rank"
    ))
}

fn first_refusal(ranks: Vec<Option<String>>) -> Option<String> {
    (ranks.into_iter().enumerate())
        .find_map(|(rank, refusal)| Some(format!("on rank {rank}, {}", refusal?)))
}
