//! Acting on the hub's news.

use std::sync::Arc;

use super::Member;
use crate::control::{
    channel::ChannelState,
    message::{Departure, Progress, ToMember, Update},
};

impl Member {
    /// Adds a channel, and acts on the news that came for it before.
    pub fn open(&self, channel: ChannelState) -> Arc<ChannelState> {
        let mut state = self.state();
        let relative = state
            .channels
            .iter()
            .find(|it| Arc::ptr_eq(&it.family, &channel.family));
        if let Some(failure) = state
            .failure
            .as_ref()
            .or(relative.and_then(|it| it.failure.get()))
        {
            channel.failure.get_or_init(|| failure.clone());
        }
        let mut early = state.early.remove(&channel.id).unwrap_or_default();
        // Departures are entered before the control loop can see the channel, or it would write off a
        // rank whose goodbye has just come. They cannot fail it, since nothing is issued yet.
        early.retain(|message| match message {
            ToMember::Left {
                rank, departure, ..
            } => channel.depart(*rank, departure.clone()).is_err(),
            _ => true,
        });
        let channel = Arc::new(channel);
        state.channels.push(Arc::clone(&channel));
        let gone = state.gone.clone();
        drop(state);
        early.into_iter().for_each(|message| self.act_on(message));
        gone.into_iter()
            .for_each(|rank| self.write_off(&channel, rank));
        channel
    }

    /// Takes a message from the hub.
    pub fn receive(&self, message: ToMember) {
        let is_failure = matches!(message, ToMember::Failed(..) | ToMember::JobFailed(..));
        self.act_on(message);
        self.state().releases.failures_heard += u64::from(is_failure);
    }

    fn act_on(&self, message: ToMember) {
        let mut state = self.state();
        let id = message.channel();
        let channel = state
            .channels
            .iter()
            .find(|channel| channel.attached && Some(channel.id) == id)
            .cloned();
        if let (Some(id), None) = (id, &channel) {
            return state.early.entry(id).or_default().push(message);
        }
        drop(state);
        match (message, channel) {
            (ToMember::Gathered { number, values, .. }, Some(channel)) => {
                let complete = values
                    .as_ref()
                    .map_or(true, |all| all.len() == channel.members.len());
                if let Some(exchange) = channel
                    .lock()
                    .exchanges
                    .get_mut(&number)
                    .filter(|_| complete)
                {
                    exchange.result = Some(values);
                }
                channel.changed.notify_all();
            }
            (ToMember::Inquire(_), Some(channel)) => {
                let waits_in = self.state().waits.first().map(|&what| what.into());
                let mut locked = channel.lock();
                let records = locked.counts.history();
                locked.outbox.push(Update::History { records, waits_in });
            }
            (ToMember::Failed(_, failure), Some(channel)) => {
                channel.lock().reported.failure = true;
                self.fail_channel(&channel, failure, true);
            }
            (ToMember::JobFailed(failure, chains), _) => {
                self.state().reported.failure = true;
                self.fail_job(failure, &chains);
            }
            (ToMember::Release(request), _) => self.state().releases.granted = request,
            (ToMember::Left { rank, .. }, Some(channel)) if rank == self.rank => {
                channel.lock().closing.was_heard = true;
                self.prune();
            }
            (
                ToMember::Left {
                    rank, departure, ..
                },
                Some(channel),
            ) => self.record_departure(&channel, rank, departure),
            (ToMember::Regrouped { ranks, port }, _) => {
                let mut state = self.state();
                state
                    .excluded
                    .extend((0..self.size).filter(|rank| ranks.binary_search(rank).is_err()));
                (state.regrouping, state.regrouped) = (None, Some((ranks, port)));
                self.changed.notify_all();
            }
            (ToMember::Gone(rank), _) => self.mark_gone(rank),
            _ => {}
        }
    }

    /// Notes that a rank has said goodbye or is lost.
    pub fn mark_gone(&self, rank: usize) {
        self.state().gone.insert(rank);
        self.channels()
            .iter()
            .for_each(|channel| self.write_off(channel, rank));
    }

    /// A rank that is gone without having left a channel never opened it. After closing, though,
    /// this rank no longer hears who leaves.
    fn write_off(&self, channel: &ChannelState, rank: usize) {
        let locked = channel.lock();
        let unheard = channel.attached
            && locked.closing.departure.is_none()
            && !locked.counts.departed.contains_key(&rank);
        drop(locked);
        if unheard && channel.members.contains(&rank) {
            let departure = Departure {
                progress: Progress::default(),
                drained: true,
                cause: None,
            };
            self.record_departure(channel, rank, departure);
        }
    }

    fn record_departure(&self, channel: &ChannelState, rank: usize, departure: Departure) {
        if let Err(failure) = channel.depart(rank, departure) {
            self.fail_channel(channel, *failure, true);
        }
    }
}
