//! Predicting the next call of a series from its earlier ones.
//!
//! The prediction depends on nothing but which calls were equal, so ranks that have made the same
//! calls predict alike. It is the call that followed the longest earlier match of the latest calls.

use std::hash::BuildHasher;

use crate::operation::Operation;

/// How many calls a series remembers: two steps of 10,000, so that the third has no surprise.
pub(super) const LONG_MEMORY: usize = 20 << 10;

/// A miss searches the whole memory, which would be too slow for a call that misses for each peer.
pub(super) const SHORT_MEMORY: usize = 512;

/// Calls that were predicted are only counted, so a step that repeats takes no memory.
#[derive(Default)]
pub(super) struct History {
    /// The calls up to the last miss, and a hash of each for the search.
    calls: Vec<Operation>,
    hashes: Vec<u64>,
    /// The calls since then have gone round `calls[start..]`, and `next` is due.
    start: usize,
    next: usize,
    hits: u64,
}

impl History {
    /// Adds a call, and returns whether it was the predicted one.
    #[inline(always)]
    pub fn add(&mut self, call: &Operation, memory: usize) -> bool {
        let is_hit = matches!(self.calls.get(self.next), Some(due) if call.repeats(due));
        if is_hit {
            (self.next, self.hits) = (self.next + 1, self.hits + 1);
            if self.next == self.calls.len() {
                self.next = self.start;
            }
        } else {
            self.learn(call.spill(), memory);
        }
        is_hit
    }

    /// The call that lies `age` calls before the latest, unless it is forgotten.
    pub fn recall(&self, age: u64) -> Option<Operation> {
        let at = match age.checked_sub(self.hits) {
            None => self.place_of(self.hits - 1 - age, self.calls.len()),
            Some(age) => (self.calls.len() as u64).checked_sub(age + 1)? as usize,
        };
        Some(self.calls[at])
    }

    fn place_of(&self, hit: u64, end: usize) -> usize {
        self.start + (hit % (end - self.start) as u64) as usize
    }

    #[cold]
    fn learn(&mut self, call: Operation, memory: usize) {
        let (known, skipped) = (self.calls.len(), self.hits.saturating_sub(memory as u64));
        for hit in skipped..self.hits {
            let at = self.place_of(hit, known);
            self.calls.push(self.calls[at]);
            self.hashes.push(self.hashes[at]);
        }
        self.calls.push(call);
        self.hashes.push(fnv::FnvBuildHasher::new().hash_one(call));
        // In steps, so that not every miss moves them all.
        if skipped > 0 || self.calls.len() > memory + memory / 4 {
            let excess = self.calls.len() - memory;
            self.calls.drain(..excess);
            self.hashes.drain(..excess);
        }
        self.start = self.calls.len() - best_period(&self.hashes);
        (self.next, self.hits) = (self.start, 0);
    }
}

/// The distance at which the end of `items` repeats for longest, or 1 if it does not. It takes linear
/// time, as the Z algorithm does.
///
/// A tie goes to the greatest distance. When a loop resumes, the least is the loop's last exit, which
/// would be predicted again after every turn.
fn best_period(items: &[u64]) -> usize {
    let back = |distance: usize| items[items.len() - 1 - distance];
    let Some(nearest) = items.iter().rev().skip(1).position(|&it| it == back(0)) else {
        return 1;
    };
    let mut lengths = vec![0u32; items.len()];
    let (mut best, mut from, mut to) = (0, 0, 0);
    for period in nearest + 1..items.len() {
        if back(period) != back(0) {
            continue;
        }
        let mut length = match period < to {
            true => (lengths[period - from] as usize).min(to - period),
            false => 0,
        };
        while period + length < items.len() && back(length) == back(period + length) {
            length += 1;
        }
        lengths[period] = length as u32;
        if length >= lengths[best] as usize {
            best = period;
        }
        if period + length > to {
            (from, to) = (period, period + length);
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call(count: usize) -> Operation {
        Operation {
            count,
            ..Operation::named("call")
        }
    }

    fn misses(history: &mut History, step: &[usize]) -> usize {
        let is_miss = |&&count: &&usize| !history.add(&call(count), LONG_MEMORY);
        step.iter().filter(is_miss).count()
    }

    #[test]
    fn any_step_is_predicted_from_its_third_time_on() {
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..2000 {
            let (mut history, kinds) = (History::default(), rng.usize(1..5));
            let setup = Vec::from_iter((0..rng.usize(..20)).map(|_| rng.usize(10..13)));
            let step = Vec::from_iter((0..rng.usize(1..60)).map(|_| rng.usize(..kinds)));
            misses(&mut history, &[setup, step.repeat(2)].concat());
            assert_eq!(misses(&mut history, &step.repeat(3)), 0, "{step:?}");
        }
    }

    #[test]
    fn a_step_that_resumes_after_other_calls_is_soon_predicted_again() {
        for step in [&[1][..], &[1, 2, 1, 3]] {
            let mut history = History::default();
            for (round, times) in [500, 500, 200, 900, 500].into_iter().enumerate() {
                let missed = misses(&mut history, &step.repeat(times));
                assert!(missed <= 2 * step.len() + 2, "{missed} in round {round}");
                misses(&mut history, &[10 + round, 20]);
            }
        }
    }

    #[test]
    fn a_step_of_ten_thousand_calls_is_served_by_a_full_history() {
        let mut history = History::default();
        misses(&mut history, &[7].repeat(3 * LONG_MEMORY));
        let step = Vec::from_iter((0..10_000).map(|it| usize::from(it == 4321) + it % 999 / 998));
        misses(&mut history, &step.repeat(2));
        let kept = history.calls.len();
        assert_eq!(misses(&mut history, &step.repeat(5)), 0);
        assert_eq!(history.calls.len(), kept);
    }

    #[test]
    fn memory_is_bounded_and_recent_calls_are_recalled() {
        let (mut history, mut all) = (History::default(), Vec::new());
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..200 {
            let step = Vec::from_iter((0..rng.usize(1..5)).map(|_| rng.usize(..9)));
            for count in step.repeat(rng.usize(1..40)) {
                history.add(&call(count), 32);
                all.push(count);
            }
            assert!(history.calls.len() <= 40);
            for (age, &count) in all.iter().rev().enumerate() {
                match history.recall(age as u64) {
                    Some(recalled) => assert_eq!(recalled, call(count)),
                    None => assert!(age >= 32),
                }
            }
        }
    }
}
