//! Acting on the hub's news.

use std::sync::Arc;

use super::Member;
use crate::control::{
    channel::ChannelState,
    message::{ToMember, Update},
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
        let early = state.early.remove(&channel.id).unwrap_or_default();
        let channel = Arc::new(channel);
        state.channels.push(Arc::clone(&channel));
        drop(state);
        early.into_iter().for_each(|message| self.act_on(message));
        channel
    }

    /// Takes a message from the hub.
    pub fn receive(&self, message: ToMember) {
        let is_failure = matches!(message, ToMember::Failed(..));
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
                let size = channel.members.len();
                if values.as_ref().map_or(true, |all| all.len() == size) {
                    channel.lock().results.insert(number, values);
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
            (ToMember::Release(request), _) => {
                let granted = &mut self.state().releases.granted;
                *granted = request.max(*granted);
            }
            (ToMember::Left { rank, .. }, Some(channel)) if rank == self.rank => {
                channel.lock().closing.was_heard = true;
                self.prune();
            }
            (
                ToMember::Left {
                    rank, departure, ..
                },
                Some(channel),
            ) => {
                if let Err(failure) = channel.depart(rank, departure) {
                    self.fail_channel(&channel, *failure, true);
                }
            }
            (ToMember::Farewell, _) => self.state().got_farewell = true,
            _ => {}
        }
    }
}
