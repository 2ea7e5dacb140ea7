//! Small values that the members of a channel exchange through the hub.

use serde::{Serialize, de::DeserializeOwned};

use super::Channel;
use crate::{Error, Result, control::Failure, operation::Operation, process};

/// Plain data that ranks can [exchange](Channel::exchange).
pub trait Value: Serialize + DeserializeOwned {}

impl<T: Serialize + DeserializeOwned> Value for T {}

/// An exchange to which this rank has contributed. It takes place even if this is dropped.
pub(crate) struct Exchange<C: AsRef<Channel>> {
    channel: C,
    what: &'static str,
    number: u64,
}

type Values = Vec<Vec<u8>>;

impl<C: AsRef<Channel>> Exchange<C> {
    /// Contributes `value`, unless a failure holds work on the GPU.
    pub fn begin(channel: C, operation: Operation, value: &[u8]) -> Result<Self> {
        channel.as_ref().check()?;
        Self::begin_regardless(channel, operation, value)
    }

    fn begin_regardless(owner: C, operation: Operation, value: &[u8]) -> Result<Self> {
        let (channel, what) = (owner.as_ref(), operation.name);
        channel.check_own()?;
        if channel.is_detached() && channel.size() > 1 {
            return Err(Error::Detached { what });
        }
        let number = channel.state.contribute(operation, value);
        let number = number.map_err(|failure| channel.abandon(*failure))?;
        channel.member().wake();
        Ok(Self {
            channel: owner,
            what,
            number,
        })
    }

    /// Blocks until all members have contributed.
    pub fn wait(self) -> Result<Values> {
        let channel = self.channel.as_ref();
        let (member, state, timeout) = (channel.member(), &*channel.state, channel.timeout());
        let _waiting = member.waiting(self.what);
        state.changed.wait_while_for(
            &mut state.lock(),
            |locked| locked.results[&self.number].is_none() && state.failure.get().is_none(),
            timeout,
        );
        // A result counts even if a failure has followed it.
        self.result().unwrap_or_else(|| {
            let patience = member.inquire(state, self.what, timeout);
            let is_open = |_: &mut _| state.failure.get().is_none();
            state
                .changed
                .wait_while_for(&mut state.lock(), is_open, patience);
            member.expire(state, self.what, timeout);
            Err(channel.error())
        })
    }

    /// As [`wait`](Self::wait), for a task.
    pub async fn wait_async(self) -> Result<Values> {
        let is_there = || self.channel.as_ref().state.lock().results[&self.number].is_some();
        let poll = || Ok::<_, Error>(is_there().then_some(()));
        let waited = self.channel.as_ref().wait_async(self.what, poll).await;
        self.result().unwrap_or_else(|| waited.map(|()| Vec::new()))
    }

    fn result(&self) -> Option<Result<Values>> {
        if process::forked() {
            return None;
        }
        let result = self
            .channel
            .as_ref()
            .state
            .lock()
            .results
            .get_mut(&self.number)?
            .take()?;
        Some(match result {
            Ok(values) => Ok(values.into_iter().map(|value| value.into_vec()).collect()),
            Err(excess) => Err(Error::TooLarge {
                bytes: excess.bytes,
                limit: excess.limit,
            }),
        })
    }
}

impl<C: AsRef<Channel>> Drop for Exchange<C> {
    fn drop(&mut self) {
        if !process::forked() {
            self.channel
                .as_ref()
                .state
                .lock()
                .results
                .remove(&self.number);
        }
    }
}

impl AsRef<Self> for Channel {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl Channel {
    /// Gives every member the values of all, in rank order. Collective and blocking.
    pub fn exchange<T: Value>(&self, label: &'static str, value: &T) -> Result<Vec<T>> {
        let bytes = postcard::to_stdvec(value).expect("values are plain data");
        let all = Exchange::begin(self, Operation::named(label), &bytes)?.wait()?;
        let decode = |(bytes, &rank): (&Vec<u8>, _)| {
            let malformed = |_| Failure::rank(rank, format!("is out of step in {label}"));
            Ok(postcard::from_bytes(bytes).map_err(malformed)?)
        };
        all.iter().zip(&self.state.members).map(decode).collect()
    }

    /// Whether every member votes yes. Collective and blocking.
    pub fn all_agree(&self, label: &'static str, vote: bool) -> Result<bool> {
        Ok(!self.exchange(label, &vote)?.contains(&false))
    }

    /// A barrier that the failure of no other channel interrupts.
    pub(crate) fn meet(&self, label: &'static str) -> Result<()> {
        let exchange = Exchange::begin_regardless(self, Operation::named(label), &[])?;
        exchange.wait().map(drop)
    }
}
