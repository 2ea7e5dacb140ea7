//! Comparing the members' collectives, and gathering the values of their exchanges.
//!
//! A member that has not claimed a collective by the next tick is asked. Either it has launched the
//! predicted call, which is a mismatch, or it promises to claim its call when it makes it. So the
//! others never wait at their gates for a member that is late, and comparing adds no deadlock.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde_bytes::ByteBuf;

use super::{
    diagnosis::{self, MemberViews},
    replies::Replies,
};
use crate::{
    control::{
        Failure,
        message::{Call, INQUIRY, Notice, Place, TOTAL_LIMIT, TooLarge},
    },
    operation::Operation,
};

/// What a member says of one collective.
pub(super) enum Word {
    Exchange(Call, Result<ByteBuf, TooLarge>),
    Claim(Call, u64),
    /// The call that it has made without a claim, or else a promise.
    Answer(Option<Call>),
}

#[derive(Default)]
pub(super) struct Gatherings(BTreeMap<u64, Gathering>);

#[derive(Default)]
struct Gathering {
    calls: BTreeMap<usize, Call>,
    values: BTreeMap<usize, Result<ByteBuf, TooLarge>>,
    /// The members that have promised, and have yet to call.
    promised: BTreeSet<usize>,
    /// The members that wait at their gates, with their tickets.
    waiting: Vec<(usize, u64)>,
    is_asked: bool,
    is_disputed: bool,
    /// How long it has been doomed. The remaining calls are awaited, to tell who the majority is.
    doomed_for: Duration,
}

impl Gatherings {
    /// Takes a member's word, and gives the result of the exchange that this completes.
    pub fn add(
        &mut self,
        (number, rank): (u64, usize),
        word: Word,
        members: &[usize],
        replies: &mut Replies,
    ) -> Result<Option<Notice>, Box<Failure>> {
        // The member's claim may have crossed the question.
        let is_awaited = self
            .0
            .get(&number)
            .is_some_and(|it| !it.calls.contains_key(&rank));
        if matches!(word, Word::Answer(_)) && !is_awaited {
            return Ok(None);
        }
        let gathering = self.0.entry(number).or_default();
        gathering.add(rank, word);
        let (called, promised) = (gathering.calls.len(), gathering.promised.len());
        if !gathering.is_disputed && called + promised == members.len() {
            replies.cleared.append(&mut gathering.waiting);
        }
        if called < members.len() {
            return Ok(None);
        }
        let mut gathering = self.0.remove(&number).unwrap_or_default();
        if let Some(failure) = gathering.mismatch(number) {
            return Err(failure.into());
        }
        let values =
            Option::<Vec<_>>::from_iter(members.iter().map(|it| gathering.values.remove(it)));
        Ok(values.map(|values| {
            let values = Result::<Vec<_>, _>::from_iter(values).and_then(|values| {
                TooLarge::check(values.iter().map(|it| it.len()).sum(), TOTAL_LIMIT)
                    .map(|()| values)
            });
            Notice::Gathered(number, values)
        }))
    }

    /// Asks the members that are missing, and fails a collective that can no longer be agreed.
    pub fn tick(
        &mut self,
        elapsed: Duration,
        views: &MemberViews,
        replies: &mut Replies,
    ) -> Option<Failure> {
        let departed = Vec::from_iter(views.iter().filter(|(_, view)| view.left));
        for (&number, gathering) in &mut self.0 {
            // One that left before this collective makes the others fail by themselves.
            for &(&rank, view) in &departed {
                if view.progress.collectives >= number && !gathering.calls.contains_key(&rank) {
                    gathering.add(rank, Word::Answer(Some(Operation::UNKNOWN.into())));
                }
            }
            let missing = views
                .iter()
                .filter(|it| !gathering.calls.contains_key(it.0));
            // An exchange waits for all anyway, so only one that has gone past it gives cause to ask.
            if !gathering.is_asked
                && (!gathering.waiting.is_empty()
                    || (missing.clone()).any(|(_, view)| view.progress.collectives >= number))
            {
                gathering.is_asked = true;
                let present = missing.filter(|(_, view)| !view.left);
                present.for_each(|(&rank, _)| replies.ask(rank, Place::Collective(number)));
            }
            if gathering.is_disputed {
                gathering.doomed_for += elapsed;
                if gathering.doomed_for >= INQUIRY || gathering.calls.len() == views.len() {
                    return gathering.mismatch(number);
                }
            }
        }
        None
    }

    /// Whether a member waits at its gate.
    pub fn holds_any(&self) -> bool {
        self.0.values().any(|it| !it.waiting.is_empty())
    }
}

impl Gathering {
    fn add(&mut self, rank: usize, word: Word) {
        let call = match word {
            Word::Exchange(call, value) => {
                self.values.insert(rank, value);
                call
            }
            Word::Claim(call, ticket) => {
                self.waiting.push((rank, ticket));
                call
            }
            Word::Answer(Some(call)) => call,
            Word::Answer(None) => {
                self.promised.insert(rank);
                return;
            }
        };
        self.is_disputed |= self.calls.values().next().is_some_and(|it| *it != call);
        self.promised.remove(&rank);
        self.calls.insert(rank, call);
    }

    fn mismatch(&self, number: u64) -> Option<Failure> {
        let calls = self.calls.iter().map(|(&rank, call)| (rank, call));
        self.is_disputed
            .then(|| diagnosis::mismatch(number, calls))?
    }
}
