//! Messages between ranks. Each is a file in the simulator's folder, which its reader removes.
//!
//! Posting never blocks and has no size limit, and a message outlives its sender. A dead rank
//! simply never answers, which is the worst that the real libraries do.

use std::fs;
use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::cuda::status::{LAUNCH_FAILED, OPERATING_SYSTEM};
use crate::ffi::{Failure, Result, ensure};
use crate::settings::SETTINGS;
use crate::{doorbell, task};

/// What a message, or a family of messages, is filed under.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Topic(u64);

/// The size of both libraries' unique ids.
pub const ID_BYTES: usize = 128;

impl Topic {
    pub fn random() -> Self {
        Self(RandomState::new().hash_one(std::process::id()))
    }

    /// The same in every process that gives the same `key`.
    pub fn of(key: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        key.hash(&mut hasher);
        Self(hasher.finish())
    }

    pub fn and(self, key: impl Hash) -> Self {
        Self::of((self, key))
    }

    /// Fills a unique id. The first bytes are left for NVSHMEM's version word.
    pub fn to_id(self) -> [u8; ID_BYTES] {
        let mut id = [0; ID_BYTES];
        id[8..16].copy_from_slice(b"gpucomm!");
        id[16..24].copy_from_slice(&self.0.to_ne_bytes());
        id
    }

    pub fn from_id(id: &[u8; ID_BYTES]) -> Option<Self> {
        let topic = Self(u64::from_ne_bytes(id[16..24].try_into().ok()?));
        (topic.to_id()[8..] == id[8..]).then_some(topic)
    }

    pub fn path(self) -> PathBuf {
        SETTINGS.dir.join(format!("mail/{:016x}", self.0))
    }
}

pub fn failed(error: io::Error) -> Failure {
    let why = format!("cannot use {}: {error}", SETTINGS.dir.display());
    Failure::new(OPERATING_SYSTEM, why)
}

/// Leaves one copy of `message` under each of `topics`.
pub fn post(topics: impl IntoIterator<Item = Topic>, message: &[u8]) -> Result {
    let draft = Topic::random().path();
    fs::write(&draft, message).map_err(failed)?;
    let linked = topics
        .into_iter()
        .try_for_each(|topic| fs::hard_link(&draft, topic.path()));
    fs::remove_file(&draft).and(linked).map_err(failed)?;
    doorbell::ring();
    Ok(())
}

/// Like [`task::until`], but spares the file system while nothing has happened.
async fn on_ring<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let mut seen = None;
    task::until(|| {
        let rings = Some(doorbell::rings());
        (std::mem::replace(&mut seen, rings) != rings).then(&mut attempt)?
    })
    .await
}

pub async fn take(topic: Topic) -> Result<Vec<u8>> {
    let path = topic.path();
    let read = on_ring(|| match fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        read => Some(read),
    });
    let message = read.await.map_err(failed)?;
    fs::remove_file(&path).map_err(failed)?;
    Ok(message)
}

/// Waits until a posted message is gone. Its reader must ring the doorbell.
pub async fn taken(topic: Topic) {
    let path = topic.path();
    on_ring(|| (!path.exists()).then_some(())).await;
}

/// Sets a flag that any number of ranks may set and see.
pub fn raise(topic: Topic) -> Result {
    fs::write(topic.path(), []).map_err(failed)?;
    doorbell::ring();
    Ok(())
}

/// Waits until a flag is set.
pub async fn raised(topic: Topic) {
    let path = topic.path();
    on_ring(|| path.exists().then_some(())).await;
}

/// Appends what the sender thinks that it is doing, for the reader to compare.
pub fn seal(mut data: Vec<u8>, label: &str) -> Vec<u8> {
    data.extend(label.bytes());
    data.extend(label.len().to_ne_bytes());
    data
}

pub fn unseal(mut message: Vec<u8>) -> (Vec<u8>, String) {
    let len = message.split_off(message.len() - size_of::<usize>());
    let len = usize::from_ne_bytes(len.try_into().expect("split at that size"));
    let label = message.split_off(message.len() - len);
    (message, String::from_utf8_lossy(&label).into_owned())
}

/// Ranks that make the same series of collective calls.
pub struct Peers {
    pub topic: Topic,
    pub rank: usize,
    pub size: usize,
    rounds: AtomicU64,
}

impl Peers {
    pub fn new(topic: Topic, rank: usize, size: usize) -> Self {
        let rounds = AtomicU64::new(0);
        Self {
            topic,
            rank,
            size,
            rounds,
        }
    }

    /// Gives every rank's `data`, in rank order. Fails on all ranks unless their labels are equal.
    pub async fn exchange(&self, label: &str, data: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let round = self.rounds.fetch_add(1, Ordering::Relaxed);
        let topic = |from: usize, to: usize| self.topic.and((round, from, to));
        let peers = || (0..self.size).filter(|&peer| peer != self.rank);
        let mine = seal(data, label);
        if self.size > 1 {
            post(peers().map(|peer| topic(self.rank, peer)), &mine)?;
        }
        let mut parts = Vec::with_capacity(self.size);
        for peer in peers() {
            let (part, theirs) = unseal(take(topic(peer, self.rank)).await?);
            ensure!(
                theirs == label,
                LAUNCH_FAILED,
                "mismatched collective {round}: rank {} called {label}, rank {peer} called {theirs}",
                self.rank
            );
            parts.push(part);
        }
        parts.insert(self.rank, unseal(mine).0);
        Ok(parts)
    }

    /// [`Self::exchange`] for a few numbers.
    pub async fn compare<const N: usize>(
        &self,
        label: &str,
        mine: [i64; N],
    ) -> Result<Vec<[i64; N]>> {
        let data = mine.iter().flat_map(|n| n.to_ne_bytes()).collect();
        let parts = self.exchange(label, data).await?;
        let numbers =
            |part: &Vec<u8>| std::array::from_fn(|i| i64::from_ne_bytes(part.as_chunks().0[i]));
        Ok(parts.iter().map(numbers).collect())
    }
}
