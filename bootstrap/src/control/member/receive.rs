//! Acting on the hub's news.

use std::sync::Arc;

use parking_lot::MutexGuard;

use super::Member;
use crate::control::{
    channel::ChannelState,
    message::{Notice, ToMember, Update},
};

impl Member {
    /// Adds a channel, and acts on the news that came for it before.
    pub fn open(&self, channel: ChannelState) -> Arc<ChannelState> {
        let mut state = self.state();
        let is_relative = |it: &&Arc<ChannelState>| Arc::ptr_eq(&it.family, &channel.family);
        let relative = state.channels.iter().find(is_relative);
        if let Some(failure) = (state.failure.as_ref()).or_else(|| relative?.failure.get()) {
            channel.failure.get_or_init(|| failure.clone());
        }
        let early = state.early.remove(&channel.id).unwrap_or_default();
        let channel = Arc::new(channel);
        state.channels.push(Arc::clone(&channel));
        drop(state);
        early.into_iter().for_each(|it| self.act_on(&channel, it));
        channel
    }

    /// Takes a message from the hub.
    pub fn receive(&self, message: ToMember) {
        let mut state = self.state();
        match message {
            ToMember::About(id, notice) => {
                let is_failure = matches!(notice, Notice::Failed(_));
                let channel = state.channels.iter().find(|it| it.attached && it.id == id);
                match channel.cloned() {
                    Some(it) => MutexGuard::unlocked(&mut state, || self.act_on(&it, notice)),
                    None => state.early.entry(id).or_default().push(notice),
                }
                state.releases.failures_heard += u64::from(is_failure);
            }
            ToMember::JobFailed(failure, chains) => {
                state.reported.failure = true;
                drop(state);
                self.fail_job(failure, &chains);
            }
            ToMember::Release(number) => {
                state.releases.granted = state.releases.granted.max(number)
            }
            ToMember::Farewell => state.got_farewell = true,
        }
    }

    fn act_on(&self, channel: &ChannelState, notice: Notice) {
        match notice {
            Notice::Gathered(_, Ok(values)) if values.len() != channel.members.len() => {}
            Notice::Gathered(number, values) => {
                if let Some(result) = channel.lock().results.get_mut(&number) {
                    *result = Some(values);
                }
                channel.changed.notify_all();
            }
            Notice::Cleared(ticket) => {
                if channel.clear(ticket) {
                    self.prune();
                }
            }
            Notice::Ask(places) => channel.answer(places),
            Notice::Inquire => {
                let waits_in = self.state().waits.first().map(|&what| what.into());
                let mut locked = channel.lock();
                let records = locked.counts.history();
                locked.outbox.push(Update::History { records, waits_in });
            }
            Notice::Failed(failure) => {
                channel.lock().reported.failure = true;
                self.fail_channel(channel, failure, true);
            }
            Notice::Left(rank, _) if rank == self.rank => {
                channel.lock().closing.was_heard = true;
                self.prune();
            }
            Notice::Left(rank, departure) => {
                if let Err(failure) = channel.depart(rank, departure) {
                    self.fail_channel(channel, *failure, true);
                }
            }
        }
    }
}
