//! Turns what the ranks did into a message that names the one at fault.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
    time::Duration,
};

use super::{
    Call, Failure,
    message::{Progress, Record, Step},
};
use crate::ranks::Ranks;

/// The most groups of ranks that one message lists.
const MOST_GROUPS: usize = 16;

/// What the hub knows of one member of a channel.
#[derive(Default)]
pub(super) struct Standing {
    pub progress: Progress,
    pub left: bool,
    /// The member's answer to the current inquiry.
    pub history: Option<Vec<Record>>,
    pub waits_in: Option<String>,
}

impl Standing {
    pub fn call(&self, number: u64) -> Option<&Call> {
        let mut records = self.history.iter().flatten();
        records
            .find(|record| record.step == Step::Collective(number))
            .map(|record| &record.call)
    }
}

pub(super) type Standings = BTreeMap<usize, Standing>;

/// Compares the calls that ranks, in ascending order, made as one operation.
pub(super) fn mismatch<'a>(
    operation: u64,
    calls: impl IntoIterator<Item = (usize, &'a Call)>,
) -> Option<Failure> {
    let mut sides = group(calls);
    sides.sort_by_key(|(_, ranks)| (std::cmp::Reverse(ranks.len()), ranks[0]));
    let [(usual, majority), odd @ ..] = sides.as_slice() else {
        return None;
    };
    let rank = odd.first()?.1[0];
    let mut detail = String::new();
    for (call, ranks) in odd.iter().take(MOST_GROUPS) {
        let _ = write!(
            detail,
            "{} called {}, ",
            Ranks(ranks),
            contrast(call, usual)
        );
    }
    let others = match majority.len() > odd[0].1.len() {
        true => "the others".into(),
        false => Ranks(majority).to_string(),
    };
    let _ = write!(detail, "{others} {}", contrast(usual, odd[0].0));
    Some(Failure::Mismatch {
        operation,
        rank,
        detail,
    })
}

/// Describes `call` with only as much detail as tells it from `other`.
fn contrast(call: &Call, other: &Call) -> String {
    if call.name == other.name {
        call.to_string()
    } else {
        call.name.clone()
    }
}

/// The members that have yet to match an operation of another's, the likeliest cause first.
pub(super) fn behind(standings: &Standings) -> Vec<usize> {
    let present = || standings.iter().filter(|(_, standing)| !standing.left);
    // A rank that has left waits for nobody in the background, so it sets no pace.
    let front = present()
        .map(|(_, standing)| standing.progress.collectives)
        .max()
        .unwrap_or(0);
    let mut late: BTreeSet<_> = present()
        .filter(|(_, standing)| standing.progress.collectives < front)
        .map(|(&rank, _)| rank)
        .collect();
    let mut waiting = BTreeSet::new();
    for (&rank, standing) in present() {
        for (&peer, traffic) in &standing.progress.transfers {
            if let Some(other) = standings.get(&peer).filter(|other| !other.left)
                && traffic.exceeds(other.progress.with(rank))
            {
                late.insert(peer);
                waiting.insert(rank);
            }
        }
    }
    // A rank that is itself waiting for a transfer only passes the delay on.
    let mut late = Vec::from_iter(late);
    late.sort_by_key(|rank| (waiting.contains(rank), standings[rank].progress.collectives));
    late
}

/// Explains a missed deadline, once the members have had the time to send their histories.
pub(super) fn timeout(kind: &str, what: String, after: Duration, standings: &Standings) -> Failure {
    let table = last_operations(kind, standings);
    if let Some(Failure::Mismatch {
        operation,
        rank,
        detail,
    }) = first_disagreement(standings)
    {
        let detail = format!("{detail}; {what} timed out after {after:.1?}{table}");
        return Failure::Mismatch {
            operation,
            rank,
            detail,
        };
    }
    let silent = standings
        .iter()
        .filter(|(_, standing)| !standing.left && standing.history.is_none());
    let silent: Vec<_> = silent.map(|(&rank, _)| rank).collect();
    let (behind, verdict) = match (silent, behind(standings)) {
        (silent, _) if !silent.is_empty() => {
            let verdict = format!("no answer from {}", Ranks(&silent));
            (silent, verdict)
        }
        (_, late) if late.is_empty() && standings.values().any(|standing| standing.left) => {
            let staying = standings.iter().filter(|(_, standing)| !standing.left);
            let staying: Vec<_> = staying.map(|(&rank, _)| rank).collect();
            let verdict = format!("all have left but {}", Ranks(&staying));
            (staying, verdict)
        }
        (_, late) => {
            let verdict = match late.as_slice() {
                [] => "no rank is behind, so a GPU or the network is slow or stuck".into(),
                [rank] => format!("rank {rank} is behind"),
                [rank, rest @ ..] => {
                    let mut rest = rest.to_vec();
                    rest.sort_unstable();
                    format!("rank {rank} is behind, and also {}", Ranks(&rest))
                }
            };
            (late, verdict)
        }
    };
    let hint = mutual_wait(&behind, standings).unwrap_or_default();
    let report = format!("{verdict}{hint} (GPUCOMM_TIMEOUT sets the deadline){table}");
    Failure::Timeout {
        what,
        after,
        behind,
        report,
    }
}

/// The rank that is behind may be stuck in something that nobody counts, as a wait for a signal is.
fn mutual_wait(behind: &[usize], standings: &Standings) -> Option<String> {
    let rank = behind.first()?;
    let what = standings.get(rank)?.waits_in.as_ref()?;
    let behind = BTreeSet::from_iter(behind);
    let ahead = standings.keys().filter(|rank| !behind.contains(rank));
    let ahead: Vec<_> = ahead.copied().collect();
    (!ahead.is_empty()).then(|| {
        format!(
            "; rank {rank} itself waits in {what}, perhaps for {}",
            Ranks(&ahead)
        )
    })
}

fn first_disagreement(standings: &Standings) -> Option<Failure> {
    let records = standings
        .values()
        .flat_map(|standing| standing.history.iter().flatten());
    let steps: BTreeSet<_> = records.map(|record| record.step).collect();
    steps.into_iter().find_map(|step| {
        let Step::Collective(number) = step else {
            return None;
        };
        let calls = standings
            .iter()
            .filter_map(|(&rank, standing)| Some((rank, standing.call(number)?)));
        mismatch(number, calls)
    })
}

/// One line for each set of ranks with the same history, the rarest first.
fn last_operations(kind: &str, standings: &Standings) -> String {
    const SHOWN: usize = 4;
    let mut lines = group(standings.iter().map(|(&rank, standing)| {
        let line = match standing.history.as_deref() {
            _ if standing.left => "has left".into(),
            None => "no answer".into(),
            Some([]) => "none".into(),
            Some(history) => {
                let last = &history[history.len().saturating_sub(SHOWN)..];
                last.iter()
                    .map(Record::to_string)
                    .collect::<Vec<_>>()
                    .join(", ")
            }
        };
        (rank, line)
    }));
    lines.sort_by_key(|(_, ranks)| (ranks.len(), ranks[0]));
    let mut table = format!("\nlast {kind} operations:");
    for (line, ranks) in lines.iter().take(MOST_GROUPS) {
        let _ = write!(table, "\n  {}: {line}", Ranks(ranks));
    }
    if lines.len() > MOST_GROUPS {
        let _ = write!(table, "\n  and {} more", lines.len() - MOST_GROUPS);
    }
    table
}

fn group<K: Ord>(items: impl IntoIterator<Item = (usize, K)>) -> Vec<(K, Vec<usize>)> {
    let mut groups = BTreeMap::<K, Vec<usize>>::new();
    for (rank, key) in items {
        groups.entry(key).or_default().push(rank);
    }
    groups.into_iter().collect()
}
