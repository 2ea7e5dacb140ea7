//! From the start of a process to its first result. Each rank starts one child for each turn.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use nccl::{Communicator, Job, Sum};

use crate::baseline::free_port;
use crate::timing::time_in_turns;

const ROUNDS: usize = 11;

pub fn compare(program: &Path) -> Result<()> {
    let job = Job::from_env()?;
    // Keeps the GPU, and MPS's server, awake between turns.
    let _context = job.device()?;
    let time = |command: &mut Command, meeting_place: String| {
        command.args([
            job.rank().to_string(),
            job.size().to_string(),
            meeting_place,
        ]);
        let output = command
            .arg(now_ns()?.to_string())
            .stderr(Stdio::inherit())
            .output()?;
        ensure!(output.status.success(), "{command:?} failed");
        let millis = String::from_utf8(output.stdout)?;
        Ok(if job.rank() == 0 {
            millis.trim().parse::<f64>()? / 1e3
        } else {
            0.0
        })
    };
    let mut turn = 0;
    let c = || {
        turn += 1;
        time(
            &mut Command::new(program),
            format!("{}.id{turn}", program.display()),
        )
    };
    let ours = || {
        let root = format!("127.0.0.1:{}", free_port(&job)?);
        time(
            Command::new(std::env::current_exe()?).arg("first-result"),
            root,
        )
    };
    time_in_turns(
        &job,
        "start to first result",
        ROUNDS,
        1,
        vec![("C", Box::new(c)), ("gpucomm", Box::new(ours))],
    )
}

/// What `main` in `baseline.c` does.
pub fn first_result(rank: usize, size: usize, root: String, start_ns: u128) -> Result<()> {
    let job = Job::builder().rank(rank, size).root(root).connect()?;
    let stream = job.device()?.new_stream()?;
    let comm = Communicator::connect(&job, &stream)?;
    let mut value = stream.clone_htod(&[1.0f32])?;
    comm.all_reduce_in_place(&mut value, Sum)?;
    comm.synchronize()?;
    ensure!(
        stream.clone_dtoh(&value)? == [size as f32],
        "the sum is wrong"
    );
    println!("{:.1}", (now_ns()? - start_ns) as f64 / 1e6);
    Ok(())
}

fn now_ns() -> Result<u128> {
    Ok(SystemTime::now().duration_since(UNIX_EPOCH)?.as_nanos())
}
