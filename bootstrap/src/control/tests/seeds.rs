//! Jobs under random faults, and a very large one. The [`World`] itself checks that no job has two
//! successors, and that no GPU work is released too early.
//!
//! `GPUCOMM_TEST_SEEDS=100000` runs more seeds than the usual few.

use std::{env, panic, time::Duration};

use super::world::{Activity, World};
use crate::control::node::TICK;

const SHORT: Duration = Duration::from_secs(6);
const LONG: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Weather {
    /// Pauses and outages that are shorter than the deadline.
    Mild,
    Deaths,
    /// A part of the job is cut off for good.
    Partition,
    Anything,
}

struct Trial {
    world: World,
    timeout: Duration,
}

impl Trial {
    fn pick(&mut self, below: usize) -> usize {
        self.world.wires.random.usize(..below)
    }

    fn any_rank(&mut self) -> usize {
        // Rank 0 and the rank that leads after it matter most.
        let size = self.world.processes.len();
        self.pick(size).min(self.pick(size + 2))
    }

    fn time_up_to(&mut self, longest: Duration) -> Duration {
        longest.mul_f64(self.world.wires.random.f64())
    }

    fn run_for(&mut self, time: Duration) {
        let until = self.world.wires.now + time;
        while self.world.wires.now < until && !self.world.is_over() {
            // With few hops in a tick, the next fault strikes in the middle of a vote.
            let hops = 1 + self.pick(4);
            self.world.tick(hops);
        }
    }

    fn run_for_up_to(&mut self, longest: Duration) {
        let time = self.time_up_to(longest);
        self.run_for(time);
    }

    fn split(&mut self, sides: usize) {
        for rank in 0..self.world.processes.len() {
            self.world.wires.sides[rank] = self.pick(sides) as u8;
        }
    }

    fn mild_fault(&mut self) {
        let (rank, time) = (self.any_rank(), self.time_up_to(self.timeout - 15 * TICK));
        match self.pick(3) {
            0 => self.world.processes[rank].paused_until = self.world.wires.now + time,
            1 => self.split(2),
            _ => self.world.wires.reset(rank),
        }
        self.run_for(time);
        self.split(1);
        self.run_for(20 * TICK);
    }

    fn any_fault(&mut self) {
        let (rank, other) = (self.any_rank(), self.any_rank());
        let until = self.world.wires.now + self.time_up_to(4 * self.timeout);
        match self.pick(9) {
            0 | 1 => self.world.kill(rank),
            2 => self.world.processes[rank].paused_until = until,
            3 => self.world.processes[rank].stalled_until = until,
            4 => self.world.wires.reset(rank),
            5 => self.world.time_out(rank, other),
            sides => self.split(sides - 5),
        }
        let longest = [5 * TICK, 30 * TICK, 3 * self.timeout][self.pick(3)];
        self.run_for_up_to(longest);
    }

    /// Whether the ranks of its job that `rank` can still go on with are enough.
    fn is_in_majority(&self, rank: usize) -> bool {
        let World {
            processes, wires, ..
        } = &self.world;
        let is_near =
            |&it: &usize| processes[it].is_active() && wires.sides[it] == wires.sides[rank];
        let team = self.world.team(rank);
        2 * team.iter().filter(|it| is_near(it)).count() + usize::from(is_near(&team[0]))
            > team.len()
    }
}

/// Gives how many ranks finished in a job of survivors, and how many were turned down.
fn run_seed(seed: u64) -> [usize; 2] {
    use Weather::*;
    let random = &mut fastrand::Rng::with_seed(seed);
    let weather = [Mild, Deaths, Partition, Anything, Anything, Anything][seed as usize % 6];
    let (size, timeout) = (
        random.usize(2..8),
        if seed.is_multiple_of(29) { LONG } else { SHORT },
    );
    let mut world = World::new(size, timeout, seed);
    world.wires.delay = random.choice([0, 100, 300]).unwrap();
    world.slowness = random
        .choice([0, timeout.as_millis() as u64 * 2 / 3])
        .unwrap();
    world.steps = [usize::MAX, random.choice([1, 2, 30]).unwrap()];
    let mut trial = Trial { world, timeout };
    trial.run_for_up_to(20 * TICK);
    let mut majority = Vec::new();
    match weather {
        Mild => {
            trial.world.steps[0] = trial.world.processes[0].steps + 2 + trial.pick(8);
            (0..3).for_each(|_| trial.mild_fault());
        }
        Deaths => {
            for _ in 0..=trial.pick(size - 1) {
                let (rank, gap) = (trial.any_rank(), [TICK, 15 * TICK, timeout][trial.pick(3)]);
                trial.world.kill(rank);
                trial.run_for_up_to(gap);
            }
        }
        Partition => {
            while trial.world.wires.sides.windows(2).all(|it| it[0] == it[1]) {
                trial.split(2);
            }
            majority.extend((0..size).filter(|&rank| trial.is_in_majority(rank)));
        }
        Anything => {
            (0..=trial.pick(6)).for_each(|_| trial.any_fault());
            trial.world.steps[0] = 2 + trial
                .world
                .processes
                .iter()
                .map(|it| it.steps)
                .max()
                .unwrap();
        }
    }
    trial.run_for(10 * timeout);

    for (rank, process) in trial.world.processes.iter().enumerate() {
        let has_finished = process.activity == Activity::Finished;
        let is_right = match weather {
            Mild => has_finished && process.jobs() == 1 && process.failure().is_none(),
            Deaths => has_finished || process.activity == Activity::Dead,
            Partition if majority.contains(&rank) => {
                has_finished && trial.world.team(rank) == majority
            }
            Partition => process.jobs() == 1 && process.minorities > 0,
            Anything => {
                !process.is_active() || process.minorities > 0 && !trial.is_in_majority(rank)
            }
        };
        let (activity, failure) = (process.activity, process.failure());
        assert!(
            is_right,
            "{weather:?}: rank {rank} of {size} is {activity:?} after {failure:?}"
        );
    }
    let is_active = trial.world.processes.iter().any(|it| it.is_active());
    assert!(
        is_active || trial.world.is_over(),
        "a control loop has not ended"
    );
    let count =
        |is: fn(&&super::world::Process) -> bool| trial.world.processes.iter().filter(is).count();
    [
        count(|it| it.activity == Activity::Finished && it.jobs() > 1),
        count(|it| it.activity == Activity::Excluded || it.minorities > 0),
    ]
}

#[test]
fn there_is_never_a_second_job_and_a_connected_majority_goes_on() {
    let seeds = env::var("GPUCOMM_TEST_SEEDS").map_or(600, |it| it.parse().unwrap());
    let (mut failed, mut survived, mut turned_down) = (Vec::new(), 0, 0);
    for seed in 0..seeds {
        match panic::catch_unwind(|| run_seed(seed)) {
            Ok([a, b]) => (survived, turned_down) = (survived + a, turned_down + b),
            Err(_) => {
                eprintln!("that was seed {seed}");
                failed.push(seed);
            }
        }
    }
    println!("{seeds} seeds: {survived} ranks went on, and {turned_down} were turned down");
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    assert!(survived as u64 > seeds && turned_down as u64 > seeds / 4);
}

/// The messages of a job that makes a barrier, loses a rank, recovers, makes another and ends.
fn messages(size: usize, lost: usize) -> usize {
    let mut world = World::new(size, LONG, 0);
    world.steps[1] = 1;
    while world.processes.iter().any(|it| it.steps == 0) {
        world.tick(100);
    }
    world.kill(lost);
    for _ in 0..100 {
        if !world.is_over() {
            world.tick(100);
        }
    }
    let survivors = world
        .processes
        .iter()
        .filter(|it| it.activity == Activity::Finished);
    assert_eq!(survivors.filter(|it| it.jobs() == 2).count(), size - 1);
    assert!(world.is_over());
    world.wires.messages
}

#[test]
fn the_messages_of_a_job_grow_in_step_with_its_ranks() {
    for lost in [0, 100] {
        let (small, large) = (messages(256, lost), messages(4096, lost));
        println!("with rank {lost} lost: {small} messages for 256 ranks, and {large} for 4,096");
        assert!(large <= 20 * small);
    }
}
