//! Which communicators may not call NCCL at the same time.
//!
//! NCCL's manual calls all parallel calls on one GPU unsafe. In its source they race only among
//! communicators that share resources, and under its implicit launch order. A call can wait for
//! peers, so a wider lock would deadlock programs that run on the C library.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::Config;

type Lock = Arc<Mutex<()>>;

#[derive(Clone, Default)]
pub(crate) struct Sharing {
    /// Whether the children of a split, and of a shrink, share this communicator's resources.
    pub with_splits: bool,
    pub with_shrinks: bool,
    has_implicit_order: bool,
    /// Whether it shares resources with any other, or may come to. They then stop together.
    pub has_family: bool,
    /// Taken for every call, before the communicator's own lock.
    pub lock: Option<Lock>,
}

impl Sharing {
    /// NCCL has copied its configuration files into the environment once a communicator exists.
    pub fn new(config: &Config, gpu: usize) -> Self {
        let is_on = |variable, setting| match std::env::var(variable) {
            Ok(value) if !value.is_empty() => value.trim() != "0",
            _ => config.is_on(setting),
        };
        let settings = Self {
            with_splits: is_on("NCCL_COMM_SPLIT_SHARE_RESOURCES", "split_share"),
            with_shrinks: is_on("NCCL_COMM_SHRINK_SHARE_RESOURCES", "shrink_share"),
            has_implicit_order: is_on("NCCL_LAUNCH_ORDER_IMPLICIT", "implicit_launch_order"),
            ..Self::default()
        };
        settings.with_own_lock(gpu)
    }

    /// For another framework's communicator, whose settings are unknown.
    pub fn borrowed(gpu: usize) -> Self {
        Self {
            lock: Some(lock_of(gpu)),
            ..Self::default()
        }
    }

    /// For a child with a `config` of its own or else with this one's, which `shares` its resources.
    pub fn child(&self, config: Option<&Config>, shares: bool, gpu: usize) -> Self {
        let mut child = config.map_or_else(
            || self.clone().with_own_lock(gpu),
            |config| Self::new(config, gpu),
        );
        if shares || self.is_borrowed() {
            child.has_family |= shares;
            child.lock.clone_from(&self.lock);
        }
        child
    }

    fn is_borrowed(&self) -> bool {
        self.lock.is_some() && !self.has_family && !self.has_implicit_order
    }

    fn with_own_lock(self, gpu: usize) -> Self {
        let has_family = self.with_splits || self.with_shrinks;
        let lock = match self.has_implicit_order {
            true => Some(lock_of(gpu)),
            false => has_family.then(Lock::default),
        };
        Self {
            has_family,
            lock,
            ..self
        }
    }
}

fn lock_of(gpu: usize) -> Lock {
    static LOCKS: Mutex<BTreeMap<usize, Lock>> = Mutex::new(BTreeMap::new());
    Arc::clone(LOCKS.lock().entry(gpu).or_default())
}
