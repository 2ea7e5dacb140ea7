//! Telling the ranks of one launch from those of another, under variables alone.

use std::{
    env, fs,
    os::unix::fs::PermissionsExt,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use gpucomm_bootstrap::{Job, LocalLaunch};

use crate::support::*;

/// Prints the `LABEL` of every rank.
fn show_labels() {
    let label = env::var("LABEL").unwrap_or_default();
    let job = Job::from_env().unwrap();
    let labels = job.all_gather(label.as_bytes()).unwrap();
    println!("met as <{}>", String::from_utf8(labels.concat()).unwrap());
}

/// A launch of two ranks at one address.
struct Pair<'a>(&'a Program, String);

impl<'a> Pair<'a> {
    fn new(program: &'a Program) -> Self {
        Self(program, format!("127.0.0.1:{}", free_port()))
    }

    fn start(&self, rank: usize, variables: &[(&str, &str)]) -> Running {
        let mut command = self.0.command();
        command.envs(plain_variables(rank, 2, &self.1));
        Running::start(command.envs(variables.iter().copied()))
    }
}

#[test]
fn two_slurm_jobs_or_steps_at_one_address_never_merge() {
    let program = Program::new(show_labels);
    let cases = [
        ([("101", "0"), ("101", "0")], "2", true),
        ([("101", "0"), ("102", "0")], "2", false),
        ([("101", "0"), ("101", "1")], "2", false),
        // A launch may be one step for each host.
        ([("101", "0"), ("101", "1")], "1", true),
    ];
    let cases = cases
        .into_iter()
        .flat_map(|case| [(case, false), (case, true)]);
    side_by_side(cases, |((ids, tasks, meet), uses_root)| {
        let pair = Pair::new(&program);
        let ranks = [0, 1].map(|rank| {
            let variables = [
                ("SLURM_JOB_ID", ids[rank].0),
                ("SLURM_STEP_ID", ids[rank].1),
                ("SLURM_PROCID", "0"),
                ("SLURM_STEP_NUM_TASKS", tasks),
                ("GPUCOMM_LAUNCHER", "env"),
                ("GPUCOMM_TOKEN", "the same for every job"),
                ("GPUCOMM_ROOT", if uses_root { &pair.1 } else { "" }),
                ("GPUCOMM_TIMEOUT", if meet { "30" } else { "3" }),
            ];
            pair.start(rank, &variables)
        });
        let [first, second] = ranks.map(Running::finish);
        if meet {
            return [first, second].iter().for_each(Outcome::assert_healthy);
        }
        first.assert_failure("missing: [1]");
        second.assert_failure("missing: [0]");
    });
}

#[test]
fn a_rank_left_from_an_earlier_launch_does_not_take_the_place_of_a_new_one() {
    let program = Program::new(show_labels);
    let pair = Pair::new(&program);
    let leftover = pair.start(1, &[("LABEL", "old")]);
    thread::sleep(Duration::from_secs(3));
    let root = pair.start(0, &[("LABEL", "new")]);
    thread::sleep(Duration::from_secs(1));
    for rank in [pair.start(1, &[("LABEL", "new")]), root] {
        assert_contains(rank.finish().output, "met as <newnew>");
    }
    leftover
        .finish()
        .assert_failure("a newer process is rank 1");
}

#[test]
fn a_rank_that_is_merely_early_still_joins() {
    let program = Program::new(show_labels);
    let pair = Pair::new(&program);
    let early = pair.start(1, &[]);
    thread::sleep(Duration::from_millis(1500));
    pair.start(0, &[]).finish().assert_healthy();
    early.finish().assert_healthy();
}

#[test]
fn a_rank_0_left_from_an_earlier_launch_gets_no_new_ranks() {
    let program = Program::new(show_labels);
    let pair = Pair::new(&program);
    let leftover = pair.start(0, &[]);
    thread::sleep(Duration::from_secs(6));
    let ranks = [1, 0].map(|rank| pair.start(rank, &[("GPUCOMM_TIMEOUT", "3")]));
    leftover
        .finish()
        .assert_failure("was started a second time");
    let [other, root] = ranks.map(Running::finish);
    root.assert_failure("start the job again");
    assert!(!other.status.success());
}

#[test]
fn ranks_share_the_secret_of_their_home_or_are_told_what_to_set() {
    let program = Program::new(show_labels);
    let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let [ours, theirs] = [0, 1].map(|it| ("HOME", folders[it].path().to_str().unwrap()));
    let pair = Pair::new(&program);
    let root = pair.start(0, &[ours]);
    let started = Instant::now();
    pair.start(1, &[theirs])
        .finish()
        .assert_failure("GPUCOMM_TOKEN=none");
    assert!(started.elapsed() < PATIENT / 2);
    pair.start(1, &[ours]).finish().assert_healthy();
    assert_contains(root.finish().output, "a caller was refused: its token");

    for token in ["none", "a secret"] {
        let start = |(rank, home)| pair.start(rank, &[home, ("GPUCOMM_TOKEN", token)]);
        let ranks = [(0, ours), (1, theirs)].map(start);
        assert_healthy(ranks);
    }

    let secret = folders[0].path().join(".gpucomm/secret");
    assert_eq!(
        fs::metadata(&secret).unwrap().permissions().mode() & 0o777,
        0o600
    );
    assert_eq!(fs::read_dir(secret.parent().unwrap()).unwrap().count(), 1);
    fs::set_permissions(&secret, fs::Permissions::from_mode(0o644)).unwrap();
    pair.start(0, &[ours])
        .finish()
        .assert_failure("other users can open it");
}

#[test]
#[ignore = "needs root"]
fn ranks_of_one_machine_need_no_home_as_root() {
    let program = Program::new(show_labels);
    let switch = Switch::new(1);
    let ranks = [0, 1].map(|rank| {
        let mut command = switch.hosts[0].enter();
        command.envs(plain_variables(rank, 2, "localhost:29500"));
        program.start_under(command.env("HOME", "/proc/nonesuch"))
    });
    assert_healthy(ranks);
}

#[test]
fn the_key_of_the_launcher_still_counts_at_another_address() {
    let program = Program::new(show_labels);
    let (launch, root) = (
        LocalLaunch::new(2).unwrap(),
        format!("127.0.0.1:{}", free_port()),
    );
    let homes = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let ranks = [0, 1].map(|rank| {
        let mut command = program.command();
        launch.configure(rank, command.env("GPUCOMM_ROOT", &root));
        Running::start(command.env("HOME", homes[rank].path()))
    });
    assert_healthy(ranks);
    assert_eq!(fs::read_dir(homes[0].path()).unwrap().count(), 0);
}

#[test]
fn a_worker_that_inherits_the_variables_of_a_rank_is_told_so_at_once() {
    let program = Program::new(|| {
        if env::var_os("WORKER").is_some() {
            return println!("a job of {}", Job::from_env().unwrap().size());
        }
        let job = Job::from_env().unwrap();
        let worker = |launcher| {
            let mut shell = Command::new("sh");
            shell
                .args(["-c", r#""$@"; exit"#, "-"])
                .args(env::args_os());
            Running::start(shell.env("WORKER", "1").env("GPUCOMM_LAUNCHER", launcher)).finish()
        };
        let words = format!(
            "process {}, which is rank {} already",
            std::process::id(),
            job.rank()
        );
        worker("").assert_failure(&words);
        assert_contains(worker("none").output, "a job of 1");
        job.barrier().unwrap();
    });
    program.run(2, &[]).iter().for_each(Outcome::assert_healthy);
}

#[test]
fn a_master_address_that_cannot_be_a_host_fails_at_once() {
    let program = Program::new(show_labels);
    for list in ["node1,node2", "node1\nnode2", "node1 node2", "node[1-2]"] {
        let outcome = Pair::new(&program)
            .start(1, &[("MASTER_ADDR", list)])
            .finish();
        outcome.assert_failure("MASTER_ADDR");
        outcome.assert_failure("cannot be the name or the address of one host");
    }
}

#[test]
#[ignore = "needs root"]
fn a_master_address_that_does_not_resolve_yet_is_waited_for_aloud_as_root() {
    let program = Program::new(show_labels);
    let switch = Switch::new(2);
    let ranks = [0, 1].map(|rank| {
        let mut command = switch.hosts[rank].enter();
        program.start_under(command.envs(plain_variables(rank, 2, "pod-0:29500")))
    });
    ranks[1].await_output("pod-0 does not resolve yet");
    fs::write(&switch.names, "10.7.0.1 pod-0\n").unwrap();
    ranks
        .map(Running::finish)
        .iter()
        .for_each(Outcome::assert_success);
}

#[test]
fn the_limit_on_descriptors_is_raised_or_else_named_at_once() {
    const SIZE: usize = 40;
    let program = Program::new(show_labels);
    let run = |limit: &str, disabled| {
        let launch = LocalLaunch::new(SIZE).unwrap();
        let start = |rank| {
            let mut shell = Command::new("sh");
            shell.args(["-c", &format!(r#"ulimit {limit} 32; exec "$@""#), "-"]);
            launch.configure(rank, shell.env("GPUCOMM_DISABLE", disabled));
            program.start_under(&mut shell)
        };
        let ranks = Vec::from_iter((0..SIZE).rev().map(start));
        Vec::from_iter(ranks.into_iter().map(Running::finish))
    };
    run("-Sn", "").iter().for_each(Outcome::assert_healthy);
    for (limit, disabled, words) in [
        ("-n", "", "the hard limit is 32; raise `ulimit -Hn`"),
        (
            "-Sn",
            "descriptor-limit",
            "the limit is 32; raise `ulimit -n`",
        ),
    ] {
        run(limit, disabled)
            .iter()
            .for_each(|rank| rank.assert_failure(words));
    }
}

#[test]
#[ignore = "needs 1,024 processes, and a hard limit above 1,024 descriptors"]
fn a_thousand_ranks_meet_under_the_default_limit_on_descriptors() {
    let program = Program::new(|| {
        let job = Job::from_env().unwrap();
        job.barrier().unwrap();
        println!("one of {}", job.size());
    });
    let script = r#"ulimit -Sn 1024
        for rank in $(seq 0 1023); do GPUCOMM_RANK=$rank "$@" & done; wait"#;
    let (launch, mut shell) = (LocalLaunch::new(1024).unwrap(), Command::new("sh"));
    launch.configure(0, shell.args(["-c", script, "-"]));
    let outcome = program.run_under(shell.env("GPUCOMM_TIMEOUT", "80"));
    outcome.assert_healthy();
    assert_eq!(outcome.output.matches("one of 1024").count(), 1024);
}
