//! Turns what the ranks did into a message that names the one at fault.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
};

use crate::{
    control::{
        Failure,
        failure::{Cause, Overdue},
        message::{Call, Progress, Record, STAYS_HELD, Step, ToMember},
    },
    ranks::{Ranks, by_majority},
};

/// The most sets of ranks that one message lists.
const MOST_SIDES: usize = 16;

const UNCOUNTED: &str = "Either a rank has skipped work that is not counted, such as a kernel or a \
                         replay of a framework's own graph, or a GPU or the network is slow or stuck";

/// What the hub knows of one member of a channel.
#[derive(Default)]
pub(super) struct MemberView {
    pub progress: Progress,
    pub left: bool,
    /// For how long it lets another stay behind, if that is not the job's deadline.
    pub patience: Option<std::time::Duration>,
    /// The members that have had transfers with this one, and its departure if only they are told.
    pub partners: BTreeSet<usize>,
    pub late_news: Option<ToMember>,
    /// The member's answer to the current inquiry.
    pub history: Option<Vec<Record>>,
    pub waits_in: Option<String>,
}

impl MemberView {
    /// Whether it has not answered the last inquiry.
    pub fn is_silent(&self) -> bool {
        !self.left && self.history.is_none()
    }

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
        let call = contrast(call, usual);
        let _ = write!(detail, "{} called {call}, ", Ranks(ranks));
    }
    let others = match majority.len() > odd[0].1.len() {
        true => "the others".into(),
        false => Ranks(majority).to_string(),
    };
    let _ = write!(detail, "{others} {}", contrast(usual, odd[0].0));
    Some(Failure::mismatch(operation, rank, detail))
}

/// Describes `call` with only as much detail as tells it from `other`.
fn contrast(call: &Call, other: &Call) -> String {
    if call.name == other.name {
        call.to_string()
    } else {
        call.name.clone()
    }
}

/// The members that remain, and have issued fewer collectives than one of `leaders`.
pub(super) fn lagging<'a>(
    views: &MemberViews,
    leaders: impl Iterator<Item = &'a MemberView>,
) -> BTreeSet<usize> {
    let front = leaders.map(|view| view.progress.collectives).max();
    let lags = |view: &MemberView| !view.left && Some(view.progress.collectives) < front;
    views
        .keys()
        .copied()
        .filter(|it| lags(&views[it]))
        .collect()
}

/// The members that have yet to match an operation of another's, the likeliest cause first.
pub(super) fn behind(views: &MemberViews) -> Vec<usize> {
    let present = || views.iter().filter(|(_, view)| !view.left);
    // A rank that has left waits for nobody in the background, so it sets no pace.
    let mut late = lagging(views, present().map(|(_, view)| view));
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
pub(super) fn timeout(kind: &str, name: &str, wait: Overdue, views: &MemberViews) -> Failure {
    let history = last_operations(kind, views);
    if let Some(mut failure) = first_disagreement(views) {
        if let Cause::Mismatch { detail, .. } = &mut failure.cause {
            let Overdue { what, after } = wait;
            let _ = write!(detail, "; {what} timed out after {after:.1?}{history}");
        }
        return failure;
    }
    let present = Vec::from_iter(views.keys().copied().filter(|rank| !views[rank].left));
    let silent = Vec::from_iter(present.iter().copied().filter(|it| views[it].is_silent()));
    let late = behind(views);
    let (verdict, behind) = match &late[..] {
        _ if !silent.is_empty() => {
            let verdict = format!("no answer from {}{STAYS_HELD}", Ranks(&silent));
            (verdict, silent)
        }
        [] if present.len() < views.len() => {
            (format!("all have left but {}", Ranks(&present)), present)
        }
        [] => (format!("no rank is behind on `{name}`. {UNCOUNTED}"), late),
        [rank] => (format!("rank {rank} is behind on `{name}`"), late),
        [rank, rest @ ..] => {
            let mut rest = rest.to_vec();
            rest.sort_unstable();
            let also = format!("and also {}", Ranks(&rest));
            (format!("rank {rank} is behind on `{name}`, {also}"), late)
        }
    };
    let verdict = verdict + &mutual_wait(&behind, views).unwrap_or_default();
    wait.blame(behind, verdict, history)
}

/// The rank that is behind may be stuck in something that nobody counts, as a wait for a signal is.
fn mutual_wait(behind: &[usize], views: &MemberViews) -> Option<String> {
    let rank = behind.first()?;
    let what = views.get(rank)?.waits_in.as_ref()?;
    let behind = BTreeSet::from_iter(behind);
    let ahead = views.keys().filter(|rank| !behind.contains(rank));
    let ahead: Vec<_> = ahead.copied().collect();
    let guess = format!("perhaps for {}", Ranks(&ahead));
    (!ahead.is_empty()).then(|| format!("; rank {rank} itself waits in {what}, {guess}"))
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
            Some(history) => Record::list(&history[history.len().saturating_sub(SHOWN)..]),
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
