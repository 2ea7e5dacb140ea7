//! The hub's view of one channel.

use std::{collections::HashMap, time::Duration};

use super::{
    diagnosis::{self, MemberView, MemberViews},
    gatherings::{Gatherings, Word},
    pairs::Pairs,
    replies::{Outbox, Replies},
};
use crate::control::{
    Failure, Waiter,
    failure::Overdue,
    message::{ChannelId, Departure, HERALDED, INQUIRY, Notice, Place, Progress, ToMember, Update},
};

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
    gatherings: Gatherings,
    pairs: Pairs,
    /// The wait that the members' histories are to explain, and for how long they have been awaited.
    inquiry: Option<(Overdue, Duration)>,
    pub failed: bool,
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

    /// A team may be dropped while its work still waits at the gate.
    pub fn is_empty(&self) -> bool {
        self.present == 0 && !self.gatherings.holds_any() && !self.pairs.holds_any()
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
            Update::Patience(patience) => {
                view.patience = patience;
                self.stalled.clear();
            }
            _ if self.failed => {}
            Update::Stuck(_) => {}
            Update::Contribute { number, .. } | Update::Collective { number, .. } => {
                view.progress.collectives = view.progress.collectives.max(number);
                self.stalled.remove(&rank);
                return self.compare(rank, update, outbox);
            }
            Update::Transfers { .. } | Update::Answers(_) => {
                return self.compare(rank, update, outbox);
            }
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
            Update::Overdue(wait) => return self.inquire(wait),
            Update::Fail(failure) => return self.fail(failure),
        }
        None
    }

    /// Looks for members that have stalled or strayed. They may be blocked where no wait of ours
    /// can see it.
    pub fn tick(
        &mut self,
        elapsed: Duration,
        timeout: Duration,
        outbox: &mut Outbox,
    ) -> Option<Notice> {
        if self.failed {
            return None;
        }
        let mut replies = Replies::default();
        let mismatch = (self.gatherings.tick(elapsed, &self.views, &mut replies))
            .or_else(|| self.pairs.tick(elapsed, &self.views, &mut replies));
        if let Some(failure) = mismatch {
            return self.fail(failure);
        }
        replies.send(self.id, outbox);
        if let Some((_, age)) = &mut self.inquiry {
            *age += elapsed;
            return (*age >= INQUIRY).then(|| self.conclude())?;
        }
        let behind = diagnosis::behind(&self.views).into_iter();
        let time_of = |rank| self.stalled.get(&rank).map(|&time| time + elapsed);
        self.stalled = HashMap::from_iter(behind.map(|it| (it, time_of(it).unwrap_or_default())));
        let patience = self.views.values().map(|it| it.patience.unwrap_or(timeout));
        let timeout = patience.max().unwrap_or(timeout);
        if self.stalled.values().any(|&time| time >= timeout) {
            let (what, after) = (format!("a {} operation", self.kind), timeout);
            return self.inquire(Overdue { what, after });
        }
        None
    }

    fn compare(&mut self, rank: usize, update: Update, outbox: &mut Outbox) -> Option<Notice> {
        let mut replies = Replies::default();
        match self.take_word(rank, update, &mut replies) {
            Err(failure) => self.fail(*failure),
            Ok(gathered) => {
                replies.send(self.id, outbox);
                gathered
            }
        }
    }

    fn take_word(
        &mut self,
        rank: usize,
        update: Update,
        replies: &mut Replies,
    ) -> Result<Option<Notice>, Box<Failure>> {
        let (gatherings, pairs, members) = (&mut self.gatherings, &mut self.pairs, &self.members);
        match update {
            Update::Contribute {
                number,
                call,
                value,
            } => {
                return gatherings.add(
                    (number, rank),
                    Word::Exchange(call, value),
                    members,
                    replies,
                );
            }
            Update::Collective {
                ticket,
                number,
                call,
            } => {
                gatherings.add((number, rank), Word::Claim(call, ticket), members, replies)?;
            }
            Update::Transfers {
                ticket,
                call,
                halves,
            } => pairs.add((rank, ticket), call, halves, replies)?,
            Update::Answers(answers) => {
                for (place, call) in answers {
                    match place {
                        Place::Collective(number) => {
                            gatherings.add((number, rank), Word::Answer(call), members, replies)?;
                        }
                        Place::Transfer(transfer) => pairs.answer(transfer, call, replies)?,
                    }
                }
            }
            _ => {}
        }
        Ok(None)
    }

    fn inquire(&mut self, wait: Overdue) -> Option<Notice> {
        let is_first = self.inquiry.is_none();
        self.inquiry.get_or_insert((wait, Duration::ZERO));
        is_first.then_some(Notice::Inquire)
    }

    fn conclude(&mut self) -> Option<Notice> {
        let (wait, _) = self.inquiry.take()?;
        self.fail(diagnosis::timeout(
            &self.kind,
            &self.name,
            wait,
            &self.views,
        ))
    }

    fn fail(&mut self, failure: Failure) -> Option<Notice> {
        self.failed = true;
        (self.gatherings, self.pairs) = Default::default();
        Some(Notice::Failed(failure))
    }
}
