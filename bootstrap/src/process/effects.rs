//! The switches for everything that touches the whole process.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;

use crate::{Error, Result, environment::Environment};

/// Something that these crates do to the whole process, and that a host program may forbid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Effect {
    /// Ending a process that is stuck after a failure, and changing its exit status. Without it,
    /// stuck work stays stuck, and [`on_stuck`] hears of it.
    Exit,
    /// Leaving the job in an exit handler. Without it, the program calls
    /// [`finish`](crate::process::finish) before it exits.
    ExitHook,
    /// Refusing calls in the child of a `fork`, and closing the job's sockets there. Without it, a
    /// child must neither use nor drop a handle.
    ForkHandler,
    /// Setting NVSHMEM's variables. Without it, a world that needs one refuses to start.
    Environment,
    /// Starting a shell under Hydra, which gives the other ranks a second to name a killed one.
    ChildProcess,
    /// Writing failures and warnings to standard error when no `tracing` subscriber takes them.
    Stderr,
    /// Raising the soft limit on descriptors for a large job. Without it, such a job refuses to
    /// start.
    DescriptorLimit,
}

const NAMES: &[(&str, Effect)] = &[
    ("exit", Effect::Exit),
    ("exit-hook", Effect::ExitHook),
    ("fork-handler", Effect::ForkHandler),
    ("environment", Effect::Environment),
    ("child-process", Effect::ChildProcess),
    ("stderr", Effect::Stderr),
    ("descriptor-limit", Effect::DescriptorLimit),
];

const DEFAULT_GRACE: Duration = Duration::from_secs(10);

type Callback = Arc<dyn Fn(&Error) + Send + Sync>;

static DISABLED: AtomicU32 = AtomicU32::new(0);
static GRACE: Mutex<Option<Duration>> = Mutex::new(None);
static ON_STUCK: Mutex<Option<Callback>> = Mutex::new(None);

/// Forbids `effect` from now on, as naming it in `GPUCOMM_DISABLE` does. Call it before the first
/// [`Job`](crate::Job) or communicator is made.
pub fn disable(effect: Effect) {
    DISABLED.fetch_or(1 << effect as u32, Relaxed);
}

/// Sets how long a process may stay stuck after a failure before it is ended; in place of
/// `GPUCOMM_GRACE`. The default is 10 s, or the job's deadline if that is shorter.
pub fn set_grace(grace: Duration) {
    *GRACE.lock() = Some(grace);
}

/// Has `callback` run, on a thread of its own, when the process is still stuck at the end of the
/// grace. The process then ends, unless [`Effect::Exit`] is disabled.
pub fn on_stuck(callback: impl Fn(&Error) + Send + Sync + 'static) {
    *ON_STUCK.lock() = Some(Arc::new(callback));
}

impl Effect {
    #[doc(hidden)]
    pub fn is_enabled(self) -> bool {
        DISABLED.load(Relaxed) & 1 << self as u32 == 0
    }
}

pub(crate) fn grace(timeout: Duration) -> Duration {
    GRACE.lock().unwrap_or(DEFAULT_GRACE.min(timeout))
}

pub(super) fn stuck_callback() -> Option<Callback> {
    ON_STUCK.lock().clone()
}

/// The effects that `GPUCOMM_DISABLE` lists.
pub(crate) fn listed_effects(env: &Environment) -> Result<Vec<Effect>> {
    const NAME: &str = "GPUCOMM_DISABLE";
    let effect = |word: &str| {
        let known = NAMES
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(word.trim()));
        let unknown = || {
            let names: Vec<_> = NAMES.iter().map(|&(name, _)| name).collect();
            Error::setting(NAME, format!("{word:?} is none of {}", names.join(", ")))
        };
        Ok(known.ok_or_else(unknown)?.1)
    };
    let words = env.get(NAME).into_iter().flat_map(|list| list.split(','));
    words.map(effect).collect()
}

/// Applies the variables. What the program has set in code stays.
pub(super) fn read_variables(env: &Environment) -> Result<()> {
    listed_effects(env)?.into_iter().for_each(disable);
    let grace = env.seconds("GPUCOMM_GRACE")?;
    let mut current = GRACE.lock();
    *current = current.or(grace);
    Ok(())
}
