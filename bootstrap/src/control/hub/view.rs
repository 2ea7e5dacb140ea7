//! The hub's view of one channel.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use serde_bytes::ByteBuf;

use super::diagnosis::{self, MemberView, MemberViews};
use crate::{
    control::{
        Failure, Waiter,
        failure::Overdue,
        message::{
            Call, ChannelId, Departure, HERALDED, INQUIRY, Notice, Progress, TOTAL_LIMIT, ToMember,
            TooLarge, Transfer, Update,
        },
    },
    operation::Operation,
};

type Gathering = BTreeMap<usize, (Call, Result<ByteBuf, TooLarge>)>;

/// Messages to deliver, each with its audience.
pub(super) type Outbox = Vec<(Vec<usize>, ToMember)>;

#[derive(Default)]
pub(super) struct ChannelView {
    pub id: ChannelId,
    kind: String,
    pub name: String,
    members: Vec<usize>,
    pub views: MemberViews,
    present: usize,
    /// The fewest collectives of a departure that all have heard of, and whether all were drained.
    heralded: (u64, bool),
    /// For each member that is behind, how long it has stood still.
    stalled: HashMap<usize, Duration>,
    gatherings: BTreeMap<u64, Gathering>,
    /// Transfers that await their other half.
    transfers: HashMap<Transfer, Call>,
    /// What the members' histories are awaited for, and for how long they have been.
    inquiry: Option<(Question, Duration)>,
    pub failed: bool,
}

enum Question {
    /// Who holds up this wait?
    Overdue(Overdue),
    /// What did the members do that went past this exchange without taking part?
    Skipped(u64),
}

impl ChannelView {
    pub fn new(id: ChannelId, kind: String, name: String, members: Vec<usize>) -> Self {
        let views = MemberViews::from_iter(members.iter().map(|&it| (it, MemberView::default())));
        Self {
            id,
            kind,
            name,
            members,
            present: views.len(),
            heralded: (u64::MAX, true),
            views,
            ..Self::default()
        }
    }

    /// Of those that have left, a message concerns only one that may still wait for a teardown.
    pub fn audience(&self, notice: &Notice) -> Vec<usize> {
        let is_failure = matches!(notice, Notice::Failed(_));
        let concerned = self.views.iter().filter(|(_, it)| is_failure || !it.left);
        concerned.map(|(&rank, _)| rank).collect()
    }

    /// The members that have yet to match an operation, even one of a member that has left.
    pub fn unmatched(&self) -> Vec<usize> {
        let mut ranks = diagnosis::behind(&self.views);
        ranks.extend(diagnosis::lagging(&self.views, self.views.values()));
        ranks
    }

    pub fn waiter(&self, rank: usize) -> Waiter {
        let channel = self.name.clone();
        Waiter { rank, channel }
    }

    pub fn is_empty(&self) -> bool {
        self.present == 0
    }

    /// A rank that says goodbye without having left the channel never opened it.
    pub fn write_off(&mut self, rank: usize, outbox: &mut Outbox) {
        let departure = Departure {
            progress: Progress::default(),
            drained: true,
            cause: None,
        };
        self.depart(rank, departure, outbox);
    }

    fn depart(&mut self, rank: usize, departure: Departure, outbox: &mut Outbox) {
        let Some(view) = self.views.get_mut(&rank).filter(|view| !view.left) else {
            return;
        };
        (view.left, view.progress) = (true, departure.progress.clone());
        self.present -= 1;
        let (fewest, were_drained) = self.heralded;
        self.heralded = (
            fewest.min(departure.progress.collectives),
            were_drained && departure.drained,
        );
        let news = Notice::Left(rank, departure);
        let is_early = self.members.len() - self.present <= HERALDED;
        let mut audience = if is_early || self.heralded != (fewest, were_drained) {
            self.audience(&news)
        } else {
            view.late_news = Some(ToMember::About(self.id, news.clone()));
            let partners = self.views[&rank].partners.iter().copied();
            partners.filter(|it| !self.views[it].left).collect()
        };
        audience.push(rank);
        outbox.push((audience, ToMember::About(self.id, news)));
    }

    /// A member that has transfers with another must hear when that one leaves, or has left.
    fn note_partners(&mut self, rank: usize, progress: &Progress, outbox: &mut Outbox) {
        for peer in progress.transfers.keys() {
            if let Some(view) = self.views.get_mut(peer)
                && view.partners.insert(rank)
            {
                outbox.extend(view.late_news.clone().map(|news| (vec![rank], news)));
            }
        }
    }

    /// Takes a member's news, and gives what all members must then be told.
    pub fn handle(&mut self, rank: usize, update: Update, outbox: &mut Outbox) -> Option<Notice> {
        let view = self.views.get_mut(&rank)?;
        match update {
            Update::Leave(departure) => self.depart(rank, departure, outbox),
            Update::Rename(name) => self.name = name,
            _ if self.failed => {}
            Update::Stuck(_) => {}
            Update::Contribute {
                number,
                call,
                value,
            } => {
                view.progress.collectives = view.progress.collectives.max(number);
                self.stalled.remove(&rank);
                self.gatherings
                    .entry(number)
                    .or_default()
                    .insert(rank, (call, value));
                return self.complete(number);
            }
            Update::Transfer(transfer, call) => return self.pair(rank, transfer, call),
            Update::Progress(progress) => {
                if view.progress != progress {
                    view.progress = progress.clone();
                    self.stalled.remove(&rank);
                    self.note_partners(rank, &progress, outbox);
                }
            }
            Update::History { records, waits_in } => {
                (view.history, view.waits_in) = (Some(records), waits_in);
                let is_complete = !self.views.values().any(MemberView::is_silent);
                return is_complete.then(|| self.conclude())?;
            }
            Update::Overdue(wait) => return self.inquire(Question::Overdue(wait)),
            Update::Fail(failure) => return self.fail(failure),
        }
        None
    }

    /// Looks for members that have stalled or strayed. They may be blocked where no wait of ours
    /// can see it.
    pub fn tick(&mut self, elapsed: Duration, timeout: Duration) -> Option<Notice> {
        if self.failed {
            return None;
        }
        if let Some((_, age)) = &mut self.inquiry {
            *age += elapsed;
            return (*age >= INQUIRY).then(|| self.conclude())?;
        }
        if let Some((&number, gathering)) = self.gatherings.first_key_value()
            && self.views.iter().any(|(rank, view)| {
                view.progress.collectives >= number && !gathering.contains_key(rank)
            })
        {
            return self.inquire(Question::Skipped(number));
        }
        let behind = diagnosis::behind(&self.views).into_iter();
        let time_of = |rank| self.stalled.get(&rank).map(|&time| time + elapsed);
        self.stalled = HashMap::from_iter(behind.map(|it| (it, time_of(it).unwrap_or_default())));
        if self.stalled.values().any(|&time| time >= timeout) {
            let (what, after) = (format!("a {} operation", self.kind), timeout);
            return self.inquire(Question::Overdue(Overdue { what, after }));
        }
        None
    }

    fn complete(&mut self, number: u64) -> Option<Notice> {
        if self.gatherings.get(&number)?.len() < self.views.len() {
            return None;
        }
        let mut gathering = self.gatherings.remove(&number)?;
        let calls = gathering.iter().map(|(&rank, (call, _))| (rank, call));
        if let Some(failure) = diagnosis::mismatch(number, calls) {
            return self.fail(failure);
        }
        let values = self.members.iter().filter_map(|it| gathering.remove(it));
        let values = Result::<Vec<_>, _>::from_iter(values.map(|(_, value)| value));
        let values = values.and_then(|values| {
            TooLarge::check(values.iter().map(|it| it.len()).sum(), TOTAL_LIMIT).map(|()| values)
        });
        Some(Notice::Gathered(number, values))
    }

    fn pair(&mut self, rank: usize, transfer: Transfer, call: Call) -> Option<Notice> {
        let Some(other) = self.transfers.remove(&transfer) else {
            self.transfers.insert(transfer, call);
            return None;
        };
        if (call.count, &call.dtype) == (other.count, &other.dtype) {
            return None;
        }
        let Transfer { from, to, index } = transfer;
        let (send, receive) = match rank == from {
            true => (call, other),
            false => (other, call),
        };
        let detail = format!("rank {from} called {send}, rank {to} {receive}");
        let detail = format!("{detail} (counting the transfers from one to the other)");
        self.fail(Failure::mismatch(index, from.max(to), detail))
    }

    fn inquire(&mut self, question: Question) -> Option<Notice> {
        let is_first = self.inquiry.is_none();
        self.inquiry.get_or_insert((question, Duration::ZERO));
        is_first.then_some(Notice::Inquire)
    }

    fn conclude(&mut self) -> Option<Notice> {
        let failure = match self.inquiry.take()?.0 {
            Question::Overdue(wait) => {
                diagnosis::timeout(&self.kind, &self.name, wait, &self.views)
            }
            Question::Skipped(number) => {
                let gathering = self.gatherings.get(&number)?;
                let forgotten = Call::from(Operation::named("another operation"));
                let exchange = gathering.values().next().map(|(call, _)| call);
                let reached = self.views.iter();
                let reached = reached.filter(|(_, view)| view.progress.collectives >= number);
                let calls = reached.map(|(&rank, view)| {
                    let contributed = gathering.get(&rank).map(|(call, _)| call);
                    let recalled = view.call(number).filter(|&call| Some(call) != exchange);
                    (rank, contributed.or(recalled).unwrap_or(&forgotten))
                });
                diagnosis::mismatch(number, calls)?
            }
        };
        self.fail(failure)
    }

    fn fail(&mut self, failure: Failure) -> Option<Notice> {
        self.failed = true;
        self.gatherings.clear();
        self.transfers.clear();
        Some(Notice::Failed(failure))
    }
}
