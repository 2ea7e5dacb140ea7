//! What the hub has yet to hear of one channel.

use std::mem::replace;

use super::ChannelState;
use crate::control::{
    failure::Overdue,
    message::{ToHub, Update},
};

impl ChannelState {
    /// Appends the news. Contributions precede the progress that counts them, or the hub would
    /// think that they were skipped.
    pub fn report(&self, job_size: usize, with_progress: bool, out: &mut Vec<ToHub>) {
        let locked = &mut *self.lock();
        let reported = &mut locked.reported;
        let is_closed = reported.closed;
        if !replace(&mut reported.open, true) {
            let everyone = self.members.iter().copied().eq(0..job_size);
            out.push(ToHub::Open {
                channel: self.id,
                kind: self.kind.into(),
                name: locked.name.clone(),
                members: (!everyone).then(|| self.members.clone()),
            });
        }
        let mut send = |update| out.push(ToHub::About(self.id, update));
        let failure = self.failure.get();
        locked.contributions.drain(..).for_each(&mut send);
        if !is_closed && (with_progress || !locked.outbox.is_empty()) {
            let progress = locked.counts.progress();
            if progress != replace(&mut reported.progress, progress.clone()) {
                send(Update::Progress(progress));
            }
        }
        locked.outbox.drain(..).for_each(&mut send);
        if let Some(failure) = failure.filter(|_| !is_closed)
            && !replace(&mut reported.failure, true)
        {
            send(Update::Fail(failure.clone()));
        }
        if let Some((what, after)) = locked.overdue
            && (is_closed || failure.is_none())
            && !replace(&mut reported.overdue, true)
        {
            let what = what.into();
            send(Update::Overdue(Overdue { what, after }));
        }
        if let Some(departure) = locked.closing.departure.as_ref().filter(|_| !is_closed) {
            send(Update::Leave(departure.clone()));
            reported.closed = true;
        }
    }
}
