//! What holds a call back on its stream until the hub has compared it.

use std::{
    collections::BTreeSet,
    sync::{
        OnceLock,
        atomic::{
            AtomicU32, AtomicU64,
            Ordering::{Acquire, Release},
        },
    },
};

use parking_lot::Mutex;

use crate::operation::Operation;

/// The word of host memory that streams wait for. Raising it takes no CUDA call, which could block.
pub(crate) struct Counter {
    pub word: &'static AtomicU32,
    /// Where the GPU finds it.
    pub address: u64,
    context: usize,
    /// The word's value for ticket 0.
    base: u32,
}

/// Words with their contexts. They are used again and never freed, since unpinning would wait for the
/// whole GPU. A word only ever grows, so a stream that still waits for an old value comes to no harm.
static SPARE: Mutex<Vec<(usize, &'static AtomicU32)>> = Mutex::new(Vec::new());

impl Counter {
    /// A counter that has yet to get its address in `context`.
    pub fn new(context: usize) -> Self {
        /// A page of its own, whatever the machine's page size.
        #[repr(align(65536))]
        struct Page(AtomicU32);

        let spare = SPARE.lock().extract_if(.., |it| it.0 == context).next();
        let word = spare.map_or_else(|| &Box::leak(Box::new(Page(0.into()))).0, |it| it.1);
        Self {
            word,
            address: 0,
            context,
            base: word.load(Acquire),
        }
    }

    /// What the word holds once the gate is open for `ticket`. The GPU's comparison wraps too.
    pub fn value(&self, ticket: u64) -> u32 {
        self.base.wrapping_add(ticket as u32)
    }
}

impl Drop for Counter {
    fn drop(&mut self) {
        SPARE.lock().push((self.context, self.word));
    }
}

/// Each claim that is sent to the hub takes a ticket. The gate opens for them in their order, since a
/// call that follows a wrong one would meet the wrong partner.
#[derive(Default)]
pub(crate) struct Gate {
    /// The last ticket, or 0 if the gate is open for it.
    awaited: AtomicU64,
    tickets: Mutex<Tickets>,
    pub counter: OnceLock<Counter>,
}

#[derive(Default)]
struct Tickets {
    last: u64,
    uncleared: BTreeSet<u64>,
    is_released: bool,
    /// The kinds of call that have been claimed, and the ticket of the latest new kind.
    kinds: BTreeSet<&'static str>,
    first_of_kind: u64,
    /// Whether the kernels of all kinds have run.
    is_warm: bool,
}

impl Gate {
    /// The ticket that a launch must wait for now, if any.
    #[inline(always)]
    pub fn awaited(&self) -> Option<u64> {
        Some(self.awaited.load(Acquire)).filter(|&ticket| ticket > 0)
    }

    pub fn is_open_for(&self, ticket: u64) -> bool {
        self.tickets.lock().passed() >= ticket
    }

    /// Whether the first call of some kind has yet to be cleared. CUDA waits for the whole GPU to load
    /// its kernel or to grow the stacks, so the host would be blocked by a closed gate in any case,
    /// and there nothing could interrupt it.
    pub fn awaits_new_kind(&self) -> bool {
        let tickets = self.tickets.lock();
        tickets.passed() < tickets.first_of_kind
    }

    /// Notes that no call is of a new kind any more.
    pub fn set_warm(&self) {
        self.tickets.lock().is_warm = true;
    }

    pub fn take_ticket(&self, call: &Operation) -> u64 {
        self.change(|tickets| {
            tickets.last += 1;
            tickets.uncleared.insert(tickets.last);
            let is_empty = call.count == 0 && !call.dtype.is_empty();
            if !is_empty && !tickets.is_warm && tickets.kinds.insert(call.name) {
                tickets.first_of_kind = tickets.last;
            }
        })
    }

    pub fn clear(&self, ticket: u64) {
        self.change(|tickets| _ = tickets.uncleared.remove(&ticket));
    }

    /// Opens for good, as part of the release that follows a failure.
    pub fn release(&self) {
        self.change(|tickets| tickets.is_released = true);
    }

    /// Returns the last ticket.
    fn change(&self, change: impl FnOnce(&mut Tickets)) -> u64 {
        let tickets = &mut *self.tickets.lock();
        change(tickets);
        let (passed, last) = (tickets.passed(), tickets.last);
        if let Some(counter) = self.counter.get() {
            counter.word.store(counter.value(passed), Release);
        }
        self.awaited
            .store(if passed < last { last } else { 0 }, Release);
        last
    }
}

impl Tickets {
    fn passed(&self) -> u64 {
        let first = self.uncleared.first().filter(|_| !self.is_released);
        first.map_or(self.last, |first| first - 1)
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.release();
    }
}
