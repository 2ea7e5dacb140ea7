//! Invents programs from seeds, runs them, and holds their results against a model.

mod driver;
mod executor;
mod generator;
mod journal;
mod model;
mod program;
mod verdict;

use std::num::NonZero;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;
use std::{fs, thread};

use anyhow::{Context, Result};
use clap::{ArgGroup, Parser};
use parking_lot::Mutex;

use driver::Driver;
use program::Program;

/// Invents programs from seeds, runs them, and holds their results against a model.
#[derive(Parser)]
#[command(group = ArgGroup::new("where").args(["simulate", "share_gpu", "rank_of"]).required(true).multiple(true))]
struct Args {
    /// Seeds such as 7, ranges of seeds such as 0..100, or files that hold a program
    #[arg(required_unless_present = "rank_of")]
    programs: Vec<String>,

    #[command(flatten)]
    driver: Driver,

    /// How many programs run side by side
    #[arg(long, value_name = "N", default_value = "4")]
    jobs: NonZero<usize>,

    /// The most ranks that a program has. Another limit gives other programs
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u8).range(2..=generator::MOST_RANKS as i64))]
    max_ranks: u8,

    /// Start no program after this time
    #[arg(long, value_name = "SECONDS", default_value_t = f32::INFINITY, hide_default_value = true)]
    stop_after: f32,

    /// Print the programs, and do not run them
    #[arg(long)]
    print: bool,

    /// Be a rank of the run that has this folder
    #[arg(long, hide = true)]
    rank_of: Option<PathBuf>,
}

impl Args {
    /// The programs that one argument stands for, with their names.
    fn programs(&self, argument: &str) -> Result<Vec<(String, Program)>> {
        let range = argument.split_once("..");
        let range = range.and_then(|(start, end)| Some(start.parse().ok()?..end.parse().ok()?));
        let seed = argument
            .parse()
            .ok()
            .map(|seed: u32| u64::from(seed)..u64::from(seed) + 1);
        let Some(seeds) = range.or(seed) else {
            let context =
                || format!("{argument} is no seed, range of seeds or file with a program");
            let text = fs::read_to_string(argument).with_context(context)?;
            return Ok(vec![(
                argument.into(),
                ron::from_str(&text).with_context(context)?,
            )]);
        };
        let generate =
            |seed| generator::generate(seed, self.max_ranks.into(), self.driver.share_gpu);
        Ok(seeds
            .map(|seed| (format!("seed {seed}"), generate(seed)))
            .collect())
    }
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    if let Some(folder) = &args.rank_of {
        return executor::be_rank(folder);
    }
    let mut programs = Vec::new();
    for argument in &args.programs {
        programs.extend(args.programs(argument)?);
    }
    if args.print {
        programs
            .iter()
            .for_each(|(name, program)| println!("// {name}\n{program}"));
        return Ok(ExitCode::SUCCESS);
    }

    // Each program under MPS has a daemon of its own. Those do not share a GPU well, so the first
    // job runs them all, before it helps with the others.
    let queues: [Vec<_>; 2] = (programs.iter())
        .partition(|it| args.driver.uses_mps(&it.1))
        .into();
    let (queues, start) = (queues.map(|it| Mutex::new(it.into_iter())), Instant::now());
    let next = |job: usize| {
        let ours = &queues[job.min(1)..];
        (start.elapsed().as_secs_f32() < args.stop_after)
            .then(|| ours.iter().find_map(|queue| queue.lock().next()))?
    };
    let check = |(name, program): &(String, Program)| {
        let report = args.driver.check(name, program)?;
        println!("{}", report.text);
        anyhow::Ok(report.has_passed)
    };
    let work = |job| {
        std::iter::from_fn(|| next(job))
            .map(check)
            .collect::<Result<Vec<_>>>()
    };
    let results = thread::scope(|scope| {
        let jobs = Vec::from_iter((0..args.jobs.get()).map(|job| scope.spawn(move || work(job))));
        jobs.into_iter()
            .map(|job| job.join().expect("a job does not panic"))
            .collect::<Result<Vec<_>>>()
    })?
    .concat();
    let passed = results.iter().filter(|&&has_passed| has_passed).count();
    let (failed, unstarted) = (results.len() - passed, programs.len() - results.len());
    println!(
        "{passed} passed, {failed} failed, {unstarted} not started, in {:.0?}",
        start.elapsed()
    );
    Ok(ExitCode::from(u8::from(passed < programs.len())))
}
