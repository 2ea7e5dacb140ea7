//! Failures, signals, and what is left afterwards.

use crate::*;

#[test]
fn the_first_failure_is_reported_and_the_rest_are_ended() {
    let script = "[ $GPUCOMM_RANK = 1 ] && exit 7; exec sleep 600";
    let (code, _, errors) = finish(&mut run("-n 3 --grace 0.1", script));
    assert_eq!(code, 7);
    assert!(
        errors.starts_with("gpucomm: rank 1 exited with status 7\n"),
        "{errors}"
    );
    assert!(errors.contains("ended rank 0, rank 2"), "{errors}");
}

#[test]
fn a_killed_rank_is_reported_with_its_signal() {
    let (code, _, errors) = finish(&mut run("-n 1", "kill -KILL $$"));
    assert_eq!(code, 137);
    assert!(errors.contains("rank 0 was killed by SIGKILL"), "{errors}");
}

#[test]
fn survivors_get_time_to_report_a_failure() {
    let script = "[ $GPUCOMM_RANK = 1 ] && exit 3; sleep 1; echo lost rank 1";
    let (code, lines, _) = finish(&mut run("-n 2 --grace 60", script));
    assert_eq!((code, lines), (3, vec!["lost rank 1".to_owned()]));
}

#[test]
fn keep_going_lets_the_others_finish_and_fails_if_nothing_has_recovered() {
    let script = "[ $GPUCOMM_RANK = 1 ] && exit 3; sleep 0.3; echo done";
    let (code, lines, errors) = finish(&mut run("-n 2 --grace 0 --keep-going", script));
    assert_eq!((code, lines), (3, vec!["done".to_owned()]));
    assert!(errors.contains("rank 1 exited with status 3"), "{errors}");
    assert_eq!(finish(&mut run("-n 2 --keep-going", "exit 3")).0, 3);
    assert_eq!(finish(&mut run("-n 2 --keep-going", "true")).0, 0);
}

#[test]
fn a_job_past_its_timeout_is_ended() {
    let (code, _, errors) = finish(&mut run("-n 2 --timeout 0.2", "exec sleep 600"));
    assert_eq!(code, 124);
    assert!(errors.contains("did not finish within 200ms"), "{errors}");
}

#[test]
fn signals_reach_every_rank() {
    let script = "trap 'echo saved; exit 0' USR1; echo ready; while :; do sleep 0.05; done";
    let (job, _) = start(&mut run("-n 2", script), 2);
    signal(&job, Signal::USR1);
    let (code, lines, _) = summarize(job.wait_with_output().unwrap());
    assert_eq!((code, lines), (0, vec!["saved".to_owned(); 2]));
}

#[test]
fn an_interrupted_job_leaves_no_process_or_file() {
    for (options, processes, sent) in [
        ("-n 2", 2, Signal::INT),
        ("-n 2", 2, Signal::HUP),
        ("", 1, Signal::TERM),
    ] {
        let temporary = TempDir::new().unwrap();
        // Each rank also starts a daemon, which no signal to the rank's group reaches.
        let script = "setsid sleep 600 >/dev/null 2>&1 & echo $!; echo $$; wait";
        let mut command = run(&format!("--simulate {options}"), script);
        let (job, pids) = start(command.env("TMPDIR", temporary.path()), 2 * processes);
        assert!(pids.iter().all(|pid| is_running(pid)) && !is_empty(temporary.path()));

        signal(&job, sent);
        assert_eq!(
            summarize(job.wait_with_output().unwrap()).0,
            128 + sent.as_raw()
        );
        assert!(!pids.iter().any(|pid| is_running(pid)));
        assert!(is_empty(temporary.path()));
    }
}

#[test]
fn a_rank_that_ignores_signals_is_killed() {
    let (job, pids) = start(
        &mut run(
            "-n 1 --grace 0",
            "trap '' INT TERM; echo $$; exec sleep 600",
        ),
        1,
    );
    signal(&job, Signal::INT);
    assert_eq!(summarize(job.wait_with_output().unwrap()).0, 130);
    assert!(!is_running(&pids[0]));
}

#[test]
fn a_daemon_does_not_outlive_a_job_that_succeeds() {
    let (code, pids, _) = finish(&mut run("-n 1", "setsid sleep 600 & echo $!"));
    assert_eq!(code, 0);
    assert!(!is_running(&pids[0]));
}

#[test]
fn ranks_die_with_a_launcher_that_is_killed() {
    let (mut job, pids) = start(&mut run("-n 2", "echo $$; exec sleep 600"), 2);
    job.kill().unwrap();
    job.wait().unwrap();
    eventually(|| !pids.iter().any(|pid| is_running(pid)));
}

#[test]
fn suspending_the_launcher_suspends_the_ranks() {
    let (job, pids) = start(&mut run("-n 1", "echo $$; exec sleep 600"), 1);
    let is_stopped = |pid: &str| {
        fs::read_to_string(format!("/proc/{pid}/stat"))
            .unwrap()
            .contains(") T ")
    };
    signal(&job, Signal::TSTP);
    eventually(|| is_stopped(&pids[0]) && is_stopped(&job.id().to_string()));
    signal(&job, Signal::CONT);
    eventually(|| !is_stopped(&pids[0]));
    signal(&job, Signal::TERM);
    assert_eq!(summarize(job.wait_with_output().unwrap()).0, 143);
}
