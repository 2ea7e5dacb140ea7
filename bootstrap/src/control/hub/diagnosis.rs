//! Turns what the ranks did into a message that names the one at fault.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
    time::Duration,
};

use crate::{
    control::{
        Failure,
        failure::Cause,
        message::{Call, Progress, Record, STAYS_HELD, Step, ToMember},
    },
    ranks::{Ranks, by_majority},
};

/// The most sets of ranks that one message lists.
const MOST_SIDES: usize = 16;

/// What the hub knows of one member of a channel.
#[derive(Default)]
pub(super) struct MemberView {
    pub progress: Progress,
    pub left: bool,
    /// The members that have had transfers with this one, and its departure if only they are told.
    pub partners: BTreeSet<usize>,
    pub late_news: Option<ToMember>,
    /// The member's answer to the current inquiry.
    pub history: Option<Vec<Record>>,
    pub waits_in: Option<String>,
}

impl MemberView {
    pub fn call(&self, number: u64) -> Option<&Call> {
        let mut records = self.history.iter().flatten();
        records
            .find(|record| record.step == Step::Collective(number))
            .map(|record| &record.call)
    }
}

pub(super) type MemberViews = BTreeMap<usize, MemberView>;

/// Compares the calls that ranks, in ascending order, made as one operation.
pub(super) fn mismatch<'a>(
    operation: u64,
    calls: impl IntoIterator<Item = (usize, &'a Call)>,
) -> Option<Failure> {
    let sides = by_majority(calls);
    let [(usual, majority), odd @ ..] = sides.as_slice() else {
        return None;
    };
    let rank = odd.first()?.1[0];
    let mut detail = String::new();
    for (call, ranks) in odd.iter().take(MOST_SIDES) {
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
    Some(
        Cause::Mismatch {
            operation,
            rank,
            detail,
        }
        .into(),
    )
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
pub(super) fn behind(views: &MemberViews) -> Vec<usize> {
    let present = || views.iter().filter(|(_, view)| !view.left);
    // A rank that has left waits for nobody in the background, so it sets no pace.
    let front = present()
        .map(|(_, view)| view.progress.collectives)
        .max()
        .unwrap_or(0);
    let mut late: BTreeSet<_> = present()
        .filter(|(_, view)| view.progress.collectives < front)
        .map(|(&rank, _)| rank)
        .collect();
    let mut waiting = BTreeSet::new();
    for (&rank, view) in present() {
        for (&peer, traffic) in &view.progress.transfers {
            if let Some(other) = views.get(&peer).filter(|other| !other.left)
                && traffic.exceeds(other.progress.with(rank))
            {
                late.insert(peer);
                waiting.insert(rank);
            }
        }
    }
    // A rank that is itself waiting for a transfer only passes the delay on.
    let mut late = Vec::from_iter(late);
    late.sort_by_key(|rank| (waiting.contains(rank), views[rank].progress.collectives));
    late
}

/// Explains a missed deadline, once the members have had the time to send their histories.
pub(super) fn timeout(
    kind: &str,
    name: &str,
    what: String,
    after: Duration,
    views: &MemberViews,
) -> Failure {
    let history = last_operations(kind, views);
    if let Some(mut failure) = first_disagreement(views) {
        if let Cause::Mismatch { detail, .. } = &mut failure.cause {
            let _ = write!(detail, "; {what} timed out after {after:.1?}{history}");
        }
        return failure;
    }
    let silent = views
        .iter()
        .filter(|(_, view)| !view.left && view.history.is_none());
    let silent: Vec<_> = silent.map(|(&rank, _)| rank).collect();
    let (behind, verdict) = match (silent, behind(views)) {
        (silent, _) if !silent.is_empty() => {
            let verdict = format!("no answer from {}{STAYS_HELD}", Ranks(&silent));
            (silent, verdict)
        }
        (_, late) if late.is_empty() && views.values().any(|view| view.left) => {
            let staying = views.iter().filter(|(_, view)| !view.left);
            let staying: Vec<_> = staying.map(|(&rank, _)| rank).collect();
            let verdict = format!("all have left but {}", Ranks(&staying));
            (staying, verdict)
        }
        (_, late) => {
            let verdict = match late.as_slice() {
                [] => format!(
                    "no rank is behind on `{name}`. Either a rank has skipped work that is not counted, \
                     such as a kernel or a replay of a framework's own graph, or a GPU or the \
                     network is slow or stuck"
                ),
                [rank] => format!("rank {rank} is behind on `{name}`"),
                [rank, rest @ ..] => {
                    let mut rest = rest.to_vec();
                    rest.sort_unstable();
                    format!(
                        "rank {rank} is behind on `{name}`, and also {}",
                        Ranks(&rest)
                    )
                }
            };
            (late, verdict)
        }
    };
    let verdict = verdict + &mutual_wait(&behind, views).unwrap_or_default();
    Cause::Timeout {
        what,
        after,
        behind,
        verdict,
        history,
    }
    .into()
}

/// The rank that is behind may be stuck in something that nobody counts, as a wait for a signal is.
fn mutual_wait(behind: &[usize], views: &MemberViews) -> Option<String> {
    let rank = behind.first()?;
    let what = views.get(rank)?.waits_in.as_ref()?;
    let behind = BTreeSet::from_iter(behind);
    let ahead = views.keys().filter(|rank| !behind.contains(rank));
    let ahead: Vec<_> = ahead.copied().collect();
    (!ahead.is_empty()).then(|| {
        format!(
            "; rank {rank} itself waits in {what}, perhaps for {}",
            Ranks(&ahead)
        )
    })
}

fn first_disagreement(views: &MemberViews) -> Option<Failure> {
    let records = views
        .values()
        .flat_map(|view| view.history.iter().flatten());
    let steps: BTreeSet<_> = records.map(|record| record.step).collect();
    steps.into_iter().find_map(|step| {
        let Step::Collective(number) = step else {
            return None;
        };
        let calls = views
            .iter()
            .filter_map(|(&rank, view)| Some((rank, view.call(number)?)));
        mismatch(number, calls)
    })
}

/// One line for each set of ranks with the same history, the rarest first.
fn last_operations(kind: &str, views: &MemberViews) -> String {
    const SHOWN: usize = 4;
    let mut lines = by_majority(views.iter().map(|(&rank, view)| {
        let line = match view.history.as_deref() {
            _ if view.left => "has left".into(),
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
    for (line, ranks) in lines.iter().take(MOST_SIDES) {
        let _ = write!(table, "\n  {}: {line}", Ranks(ranks));
    }
    if lines.len() > MOST_SIDES {
        let _ = write!(table, "\n  and {} more", lines.len() - MOST_SIDES);
    }
    table
}
