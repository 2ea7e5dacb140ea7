//! Pauses, outages, resets and slow lines, none of which may fail a job.

use std::{
    net::TcpListener,
    thread,
    time::{Duration, Instant},
};

use gpucomm_bootstrap::Job;

use crate::support::*;

const SECOND: Duration = Duration::from_secs(1);

/// Rank 0 and rank 3 finish after a second, and the others work on.
fn outlast() {
    let job = Job::from_env().unwrap();
    let world = job.open_channel("test").unwrap();
    println!("UP");
    if matches!(job.rank(), 0 | 3) {
        thread::sleep(SECOND);
        let started = Instant::now();
        drop((world, job));
        return assert!(started.elapsed() < 4 * SECOND, "the drop blocked");
    }
    let rest = world.split(&[1, 2]).unwrap().unwrap();
    for _ in 0..25 {
        thread::sleep(SECOND / 10);
        rest.exchange("work", &()).unwrap();
        job.check().unwrap();
    }
}

#[test]
fn a_pause_as_rank_0_ends_fails_nobody() {
    let program = Program::new(outlast);
    side_by_side([0, 2, 3], |paused| {
        let ranks = program.start(4, &[]);
        ranks.iter().for_each(|rank| rank.await_output("UP"));
        ranks[paused].signal(libc::SIGSTOP);
        thread::sleep(6 * SECOND);
        ranks[paused].signal(libc::SIGCONT);
        assert_healthy(ranks);
    });
}

/// TCP alone would try again 12.6 s after the cut, which is past the deadline.
#[test]
#[ignore = "needs root"]
fn an_outage_of_most_of_the_deadline_as_rank_0_ends_fails_nobody_as_root() {
    let program = Program::new(outlast);
    let switch = Switch::new(2);
    let ranks = switch.start(&program, &[2, 2], 10);
    switch.cut_off(1);
    thread::sleep(7 * SECOND);
    switch.mend(1);
    assert_healthy(ranks);
}

/// TCP gives up after 15 minutes, which is half the default deadline. Here it does so after 6 s.
#[test]
#[ignore = "needs root"]
fn an_outage_that_outlasts_the_patience_of_tcp_fails_nobody_as_root() {
    let program = Program::new(outlast);
    let switch = Switch::new(2);
    for host in &switch.hosts {
        host.shell("echo 4 > /proc/sys/net/ipv4/tcp_retries2");
    }
    let ranks = switch.start(&program, &[2, 2], 60);
    switch.cut_off(1);
    thread::sleep(12 * SECOND);
    switch.mend(1);
    assert_healthy(ranks);
}

#[test]
#[ignore = "needs root"]
fn rank_0_sends_all_of_the_last_exchange_before_it_ends_as_root() {
    let program = Program::new(|| {
        let job = Job::from_env().unwrap();
        println!("UP");
        assert_eq!(job.all_gather(&vec![0; 1 << 20]).unwrap().len(), 8);
    });
    let switch = Switch::new(2);
    // The results take 6 s to leave.
    switch.hosts[0].shell("tc qdisc add dev eth0 root tbf rate 80mbit burst 256k latency 50ms");
    assert_healthy(switch.start(&program, &[1, 7], 60));
}

#[test]
fn a_connection_that_is_reset_is_made_again_and_loses_no_message() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let tap = Tap::new(listener.local_addr().unwrap());
    let builder = |rank| {
        Job::builder()
            .rank(rank, 2)
            .token("secret")
            .timeout(PATIENT)
    };
    let builders = [
        builder(0).listener(listener),
        builder(1).root(tap.address.to_string()),
    ];
    side_by_side(builders, |builder| {
        let job = builder.connect().unwrap();
        for round in 0..200u8 {
            if round == 100 && job.rank() == 1 {
                tap.close();
            }
            assert_eq!(job.all_gather(&[round]).unwrap(), [[round]; 2]);
        }
    });
}
