//! Ways to start ranks.

mod cluster;
mod namespace;
mod program;
mod tap;
mod threads;

use std::{
    fmt::{Debug, Display},
    net::TcpListener,
    sync::atomic::{AtomicU16, Ordering::Relaxed},
    thread,
};

pub use cluster::Switch;
use gpucomm_bootstrap::{Error, Job, Result, backend::Channel, backend::Operation};
pub use namespace::Host;
pub use program::{Outcome, Program, Running, assert_healthy};
pub use tap::Tap;
pub use threads::{PATIENT, on_ranks, on_ranks_with};

pub const ALL_REDUCE: Operation = Operation {
    count: 1024,
    dtype: "f32",
    op: "sum",
    ..Operation::named("all_reduce")
};

/// The sum of r + 1 over the ranks.
pub fn sum(job: &Job) -> usize {
    let values = job.all_gather(&[job.rank() as u8 + 1]).unwrap();
    values.iter().map(|value| usize::from(value[0])).sum()
}

/// Runs the cases of a test at the same time, since they mostly wait.
pub fn side_by_side<T: Send>(cases: impl IntoIterator<Item = T>, run: impl Fn(T) + Sync) {
    thread::scope(|scope| {
        for case in cases {
            scope.spawn(|| run(case));
        }
    });
}

/// A free port below those that the system hands out, and that no other test here is given.
pub fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let first = 10_000 + (std::process::id() % 99) as u16 * 100;
    let mut ports = std::iter::repeat_with(|| first + NEXT.fetch_add(1, Relaxed));
    ports
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .unwrap()
}

/// The variables of a pod, for a rank 0 at `host:port`.
pub fn plain_variables(rank: usize, size: usize, root: &str) -> [(&'static str, String); 5] {
    let (host, port) = root.rsplit_once(':').unwrap();
    [
        ("RANK", rank.to_string()),
        ("WORLD_SIZE", size.to_string()),
        ("MASTER_ADDR", host.into()),
        ("MASTER_PORT", port.into()),
        ("GPUCOMM_TIMEOUT", PATIENT.as_secs().to_string()),
    ]
}

/// Waits as for a GPU that never finishes.
pub fn wait_forever(channel: &Channel) -> Error {
    channel
        .wait("synchronize", None, || Result::<Option<()>>::Ok(None))
        .unwrap_err()
}

#[track_caller]
pub fn assert_contains(text: impl Display, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

#[track_caller]
pub fn assert_blames<T: Debug>(result: Result<T>, rank: usize, words: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.culprit(), Some(rank), "{error}");
    assert_contains(&error, &format!("rank {rank}"));
    assert_contains(&error, words);
}

/// What every launcher must support: right places, a second job, and survivors without rank 0.
pub fn tour() {
    let job = Job::from_env().unwrap();
    let second = Job::from_env().unwrap();
    assert_eq!(sum(&second), sum(&job));
    let (rank, size) = (job.rank(), job.size());
    let place = format!(
        "{} {rank}/{size} local {}/{}",
        job.launcher(),
        job.local_rank(),
        job.local_size()
    );
    if rank > 0 {
        let rest = job.survivors().unwrap();
        assert_eq!(sum(&rest), size * (size - 1) / 2);
    }
    println!("\n{place} done");
}
