//! Which failures each thread has been told of.

use std::{
    cell::Cell,
    collections::VecDeque,
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use crate::control::ChannelId;

/// A job of this process, and the channel on which a failure began.
pub(super) type Incident = (u64, Option<ChannelId>);

/// How many incidents a thread remembers.
const MEMORY: usize = 64;

#[derive(Debug)]
pub(super) struct Told(Mutex<VecDeque<Incident>>);

static ANY_THREAD: Told = Told(Mutex::new(VecDeque::new()));

/// How many running threads have a [`Told`] of their own.
static CALLERS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static THIS_THREAD: Arc<Told> = {
        CALLERS.fetch_add(1, Relaxed);
        Arc::new(Told(Mutex::default()))
    };
    static IS_UNSEEN: Cell<bool> = const { Cell::new(false) };
}

impl Told {
    /// Returns whether it is news.
    fn add(&self, incident: Incident) -> bool {
        let mut known = self.0.lock();
        let is_news = !known.contains(&incident);
        if is_news {
            known.truncate(MEMORY - 1);
            known.push_front(incident);
        }
        is_news
    }

    fn knows_any(&self, incidents: &[Incident]) -> bool {
        self.0.lock().iter().any(|known| incidents.contains(known))
    }
}

impl Drop for Told {
    fn drop(&mut self) {
        CALLERS.fetch_sub(1, Relaxed);
    }
}

pub(super) fn has_callers() -> bool {
    CALLERS.load(Relaxed) > 0
}

/// A thread of the program. Once it has ended, any other thread can be told in its place.
#[derive(Clone, Debug, Default)]
pub(super) struct Caller(Weak<Told>);

impl Caller {
    pub fn current() -> Self {
        Self(THIS_THREAD.try_with(Arc::downgrade).unwrap_or_default())
    }

    /// Returns whether it is news to the thread.
    pub fn tell(&self, incident: Incident) -> bool {
        let is_news = ANY_THREAD.add(incident);
        self.0.upgrade().map_or(is_news, |told| told.add(incident))
    }

    pub fn knows_any(&self, incidents: &[Incident]) -> bool {
        self.0
            .upgrade()
            .as_deref()
            .unwrap_or(&ANY_THREAD)
            .knows_any(incidents)
    }
}

/// Runs `work`, whose errors the program will not see, as in a drop.
pub fn unseen<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_UNSEEN.set(self.0);
        }
    }
    let _restore = Restore(IS_UNSEEN.replace(true));
    work()
}

pub(super) fn is_unseen() -> bool {
    IS_UNSEEN.get()
}
