//! Runs the real plans on a model of the GPUs that knows only the order which the kernels guarantee.
//!
//! Each block has a vector clock. A barrier joins the blocks of one number, and the end of a kernel
//! joins those of one rank. Two accesses to a word of which one writes must be ordered by that.

use super::*;
use crate::route::{OPERATIONS, parts, sums};

const BLOCKS: usize = 3;
const WORD: u64 = 4;

/// Of each rank's workspace, source and destination. It leaves 32 KiB for each half.
const STRIDE: u64 = 256 << 10;

type Clock = [u32; MAX_RANKS * BLOCKS];

#[derive(Clone, Default)]
struct Word {
    value: u64,
    /// The block and its time, for the last write and for the reads since.
    write: (usize, u32),
    reads: Vec<(usize, u32)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    NoTurns,
    NoFirstBarrier,
    NoLastBarrier,
}

struct Model {
    size: usize,
    memory: Vec<Word>,
    clocks: Vec<Clock>,
    turn: u64,
    fault: Fault,
}

impl Model {
    /// The `nth` of the three kinds of memory.
    fn place(&self, nth: u64, rank: usize) -> Place {
        let (own, stride) = ((nth * self.size as u64 + rank as u64) * STRIDE, STRIDE);
        Place { own, stride }
    }

    fn access(&mut self, block: usize, address: u64, value: Option<u64>) -> Result<u64, String> {
        let (word, clock) = (
            &mut self.memory[(address / WORD) as usize],
            &self.clocks[block],
        );
        let is_known = |&(other, time): &(usize, u32)| clock[other] >= time;
        if !is_known(&word.write) || value.is_some() && !word.reads.iter().all(is_known) {
            return Err(format!("a race at {address:#x}"));
        }
        match value {
            Some(value) => {
                (word.value, word.write, word.reads) = (value, (block, clock[block]), Vec::new())
            }
            None => word.reads.push((block, clock[block])),
        }
        Ok(word.value)
    }

    fn join(&mut self, blocks: impl Iterator<Item = usize> + Clone) {
        let latest = |at| blocks.clone().map(|it| self.clocks[it][at]).max().unwrap();
        let joined: Clock = std::array::from_fn(latest);
        for block in blocks {
            self.clocks[block] = joined;
            self.clocks[block][block] += 1;
        }
    }

    fn end_kernel(&mut self) {
        (0..self.size).for_each(|rank| self.join(rank * BLOCKS..(rank + 1) * BLOCKS));
    }

    fn barrier(&mut self, blocks: u32) {
        (0..blocks as usize)
            .for_each(|block| self.join((block..self.size * BLOCKS).step_by(BLOCKS)));
    }

    fn phase(
        &mut self,
        rank: usize,
        phase: &Phase,
        (blocks, half): (u32, u64),
    ) -> Result<(), String> {
        let turn = self.turn;
        let resolve = |it: u64| {
            if it & IN_TURN == 0 {
                it
            } else {
                it - IN_TURN + turn * half
            }
        };
        for at in (0..u64::from(*phase.bytes.iter().max().unwrap())).step_by(WORD as usize) {
            let block =
                rank * BLOCKS + (at / PACK / u64::from(THREADS) % u64::from(blocks)) as usize;
            let sources = (0..phase.sources as usize).filter(|&it| at < phase.bytes[it].into());
            let load =
                |it: usize| Ok((it, self.access(block, resolve(phase.from[it]) + at, None)?));
            let mut values = sources.map(load).collect::<Result<Vec<_>, String>>()?;
            if phase.sum != Sum::None {
                let sum = in_order(values.iter().map(|it| it.1));
                values = Vec::from_iter((0..phase.targets as usize).map(|target| (target, sum)));
            }
            for (target, value) in values {
                self.access(block, resolve(phase.to[target]) + at, Some(value))?;
            }
        }
        Ok(())
    }

    fn kernel(&mut self, plans: &[(Plan, u32)]) -> Result<(), String> {
        let (first, blocks) = plans[0];
        let shape = |(it, blocks): &(Plan, u32)| {
            (
                it.starts_with_barrier,
                it.count,
                it.phases.map(|it| it.ends_in_barrier),
                *blocks,
            )
        };
        assert!(plans.iter().all(|it| shape(it) == shape(&plans[0])));
        if first.starts_with_barrier == 1 && self.fault != Fault::NoFirstBarrier {
            self.barrier(blocks);
        }
        for nth in 0..first.count as usize {
            for (rank, (plan, _)) in plans.iter().enumerate() {
                self.phase(rank, &plan.phases[nth], (blocks, plan.half))?;
            }
            let is_left_out = self.fault == Fault::NoLastBarrier && nth + 1 == first.count as usize;
            if first.phases[nth].ends_in_barrier == 1 && !is_left_out {
                self.barrier(blocks);
            }
        }
        self.turn ^= u64::from(self.fault != Fault::NoTurns);
        self.end_kernel();
        Ok(())
    }

    /// The program fills its buffers, makes a random call, and reads the result.
    fn call(&mut self, random: &mut fastrand::Rng) -> Result<(), String> {
        let (operation, size) = (*random.choice(&OPERATIONS).unwrap(), self.size);
        let most = *random.choice(&[10, 3000, 20_000]).unwrap();
        let len = random.u64(1..=most.min(STRIDE / WORD / size as u64));
        let (root, is_direct, salt) = (random.usize(..size), random.bool(), random.u64(..));
        let is_in_place = random.bool() && operation != Operation::AllToAll;
        let total = len * parts(operation, size) as u64;
        let (src_len, dst_len) = match operation {
            Operation::ReduceScatter => (total, len),
            Operation::AllGather => (len, total),
            _ => (total, total),
        };
        let input = |rank: usize, at: u64| salt ^ (rank as u64) << 32 ^ at;
        let mut calls = Vec::new();
        for rank in 0..size {
            let (mut src, mut dst) = (
                self.place(1, rank),
                self.place(2 - u64::from(is_in_place), rank),
            );
            if is_in_place && src_len != dst_len {
                let shorter = if src_len < dst_len {
                    &mut src
                } else {
                    &mut dst
                };
                shorter.own += rank as u64 * len * WORD;
            }
            for at in 0..src_len {
                self.access(rank * BLOCKS, src.own + at * WORD, Some(input(rank, at)))?;
            }
            for (place, is_reached) in [&mut src, &mut dst].into_iter().zip(reached(operation)) {
                place.stride *= u64::from(is_direct && is_reached);
            }
            let (sum, bytes) = (
                if sums(operation) { Sum::F32 } else { Sum::None },
                len * WORD,
            );
            let call = Call {
                operation,
                root,
                sum,
                bytes,
                src,
                dst,
            };
            let layout = Layout::new(rank, size, BLOCKS as u32, self.place(0, rank));
            assert!(layout.stage + 2 * layout.half <= STRIDE);
            calls.push((dst.own, Vec::from_iter(layout.plans(&call, is_direct))));
        }
        self.end_kernel();
        for nth in 0..calls[0].1.len() {
            self.kernel(&Vec::from_iter(calls.iter().map(|it| it.1[nth])))?;
        }
        for (rank, at) in (0..size).flat_map(|rank| (0..dst_len).map(move |at| (rank, at))) {
            let (own, part) = (rank as u64 * len + at % len, (at / len) as usize);
            let right = match operation {
                Operation::AllReduce => in_order((0..size).map(|it| input(it, at))),
                Operation::ReduceScatter => in_order((0..size).map(|it| input(it, own))),
                Operation::AllGather => input(part, at % len),
                Operation::Broadcast => input(root, at),
                _ => input(part, own),
            };
            if self.access(rank * BLOCKS, calls[rank].0 + at * WORD, None)? != right {
                return Err(format!(
                    "{operation:?} of {len} is wrong at {at} on rank {rank}"
                ));
            }
        }
        Ok(())
    }
}

/// A sum that shows the order of its terms.
fn in_order(terms: impl Iterator<Item = u64>) -> u64 {
    terms.fold(0, |sum, term| sum.wrapping_mul(31).wrapping_add(term))
}

fn run(size: usize, calls: usize, fault: Fault) -> Result<(), String> {
    let start = |block| std::array::from_fn(|at| u32::from(at == block));
    let mut model = Model {
        size,
        memory: vec![Word::default(); 3 * size * (STRIDE / WORD) as usize],
        clocks: (0..size * BLOCKS).map(start).collect(),
        turn: 0,
        fault,
    };
    let mut random = fastrand::Rng::with_seed(size as u64);
    (0..calls).try_for_each(|_| model.call(&mut random))
}

#[test]
fn every_plan_gives_the_right_words_with_no_race() {
    for size in 2..=MAX_RANKS {
        assert_eq!(run(size, 300 / size, Fault::None), Ok(()), "{size} ranks");
    }
}

#[test]
fn the_model_needs_the_turns_and_each_barrier() {
    for fault in [Fault::NoTurns, Fault::NoFirstBarrier, Fault::NoLastBarrier] {
        let problem = run(3, 100, fault).unwrap_err();
        assert!(problem.starts_with("a race"), "{fault:?}: {problem}");
    }
}

#[test]
fn the_lines_and_both_halves_fit_the_workspace() {
    for (size, stride) in (2..=MAX_RANKS).flat_map(|size| [(size, 2 << 20), (size, 2 << 30)]) {
        let layout = Layout::new(0, size, 1, Place { own: 0, stride });
        assert!(CONTROL_BYTES + 2 * size as u64 * layout.line_slot <= layout.stage);
        assert!(layout.stage + 2 * layout.half <= stride && layout.half <= LONGEST);
        assert!(layout.fits_lines(16_000) && !layout.fits_lines(layout.line_slot / 2 + 1));
    }
}
