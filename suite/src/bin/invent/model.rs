//! The right results: all ranks take each step together, in the order of the list, on the CPU.

use std::collections::{BTreeMap, BTreeSet};

use crate::journal::Digest;
use crate::program::{Call, Fault, Op, Place, Program, Step};

#[derive(Default)]
pub struct Expected {
    /// What each read gives, by step and rank.
    pub reads: BTreeMap<(usize, usize), Digest>,
    /// The ranks that need something that the faulty one never issues.
    pub must_fail: BTreeSet<usize>,
}

/// What a buffer holds before the first step.
pub fn initial_values(rank: usize, buffer: usize, len: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed((rank * 1000 + buffer) as u64);
    (0..len).map(|_| rng.u32(..)).collect()
}

/// What a rank adds to the sum with which it goes on after a failure.
pub fn token(rank: usize) -> u32 {
    1 << rank
}

pub fn run(program: &Program) -> Expected {
    let buffers = |rank| {
        let values = |buffer| initial_values(rank, buffer, program.len);
        (0..program.buffers.len()).map(values).collect()
    };
    let mut values: Vec<Vec<_>> = (0..program.ranks).map(buffers).collect();
    let mut expected = Expected::default();
    // The rank that has stopped, in all its threads and in one of the present phase.
    let (mut gone, mut going) = (None, None);
    // The rank whose call differs, and the step.
    let mut odd = None;
    for phase in program.phases() {
        for index in phase {
            let (thread, step) = &program.steps[index];
            match *step {
                Step::Copy { from, to, .. } => {
                    values.iter_mut().for_each(|it| it[to] = it[from].clone())
                }
                Step::Read { buffer, .. } => {
                    let read = |rank: usize| ((index, rank), Digest::of(&values[rank][buffer]));
                    expected.reads.extend((0..program.ranks).map(read));
                }
                Step::Fault(rank, Fault::Differ) => odd = Some((rank, index + 1)),
                Step::Fault(rank, fault) if fault != Fault::Lag => going = Some((rank, thread)),
                _ => {}
            }
            let absent = gone.or(going.filter(|it| it.1 == thread).map(|it| it.0));
            let absent = absent.or(odd.filter(|it| it.1 == index).map(|it| it.0));
            for call in program.calls(step) {
                for members in program.comms[call.comm].parts() {
                    apply(call, members, &mut values);
                    if needs_all(call.op) && absent.is_some_and(|it| members.contains(&it)) {
                        expected.must_fail.extend(members);
                    }
                }
            }
        }
        gone = going.map(|(rank, _)| rank);
    }
    expected
}

fn needs_all(op: Op) -> bool {
    use Op::*;
    matches!(
        op,
        AllReduce | AllGather | ReduceScatter | AllToAll | Barrier
    )
}

/// `values` has each rank's buffers.
fn apply(call: Call, members: &[usize], values: &mut [Vec<Vec<u32>>]) {
    let sources = Vec::from_iter(members.iter().map(|&rank| values[rank][call.from].clone()));
    let (size, len) = (members.len(), sources[0].len());
    let block = |index: usize| index * len / size..(index + 1) * len / size;
    let sum_at = |at: usize| sources.iter().map(|it| it[at]).fold(0, u32::wrapping_add);
    let sum: Vec<_> = (0..len).map(sum_at).collect();
    for (index, &rank) in members.iter().enumerate() {
        let (place, to) = (Place { index, size }, &mut values[rank][call.to]);
        match call.op {
            op if !op.writes(place) => {}
            Op::Reduce(root) if place.root(root) != index => {}
            Op::AllReduce | Op::Reduce(_) => to.clone_from(&sum),
            Op::ReduceScatter => to[block(index)].copy_from_slice(&sum[block(index)]),
            Op::AllGather => {
                *to = (0..size)
                    .flat_map(|it| &sources[it][block(it)])
                    .copied()
                    .collect()
            }
            Op::AllToAll => {
                *to = sources
                    .iter()
                    .flat_map(|it| &it[block(index)])
                    .copied()
                    .collect()
            }
            Op::Broadcast(root) => to.clone_from(&sources[place.root(root)]),
            Op::Shift(distance) | Op::Get(distance) | Op::Send(_, distance) => {
                to.clone_from(&sources[place.behind(distance)]);
            }
            Op::Pipeline => to.clone_from(&sources[0]),
            Op::Barrier => {}
        }
    }
}
