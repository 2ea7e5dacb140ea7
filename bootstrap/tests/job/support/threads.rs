//! Ranks as threads of the test.

use std::{net::TcpListener, thread, time::Duration};

use gpucomm_bootstrap::{Job, JobBuilder};

/// A timeout that no healthy test reaches, even on a busy machine.
pub const PATIENT: Duration = Duration::from_secs(30);

pub fn on_ranks(size: usize, rank: impl Fn(Job) + Sync) {
    on_ranks_with(size, |_, builder| builder, rank);
}

pub fn on_ranks_with(
    size: usize,
    configure: impl Fn(usize, JobBuilder) -> JobBuilder,
    run: impl Fn(Job) + Sync,
) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let root = listener.local_addr().unwrap().to_string();
    let mut listener = Some(listener);
    thread::scope(|scope| {
        for rank in 0..size {
            let builder = Job::builder()
                .rank(rank, size)
                .token("secret")
                .timeout(PATIENT);
            let builder = match listener.take() {
                Some(listener) => builder.listener(listener),
                None => builder.root(&root),
            };
            let builder = configure(rank, builder);
            scope.spawn(|| run(builder.connect().unwrap()));
        }
    });
}
