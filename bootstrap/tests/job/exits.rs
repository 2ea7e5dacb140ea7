//! Teardowns that a drop has left to the process's exit.

use std::{
    env, mem, process,
    sync::{Arc, Mutex},
};

use gpucomm_bootstrap::{
    Job,
    backend::{Ending, Waited, wait_in_drop},
};

use crate::support::*;

fn setting(name: &str) -> i32 {
    env::var(name).unwrap().parse().unwrap()
}

/// Leaves a channel to the exit, as a library does that cannot finish its teardown.
fn put_off(job: &Job, ending: Ending) {
    let channel = job.open_channel("test").unwrap();
    channel.finish_at_exit(move || {
        println!("the teardown ran");
        ending
    });
    mem::forget(channel);
}

#[test]
fn a_wait_gives_its_result_to_the_drop_or_else_to_the_thread() {
    let prompt = wait_in_drop(|| 1, |late| late + 10);
    assert!(matches!(prompt, Waited::Done(1)), "{prompt:?}");

    static GATE: Mutex<()> = Mutex::new(());
    let closed = GATE.lock().unwrap();
    let Waited::Late(pending) = wait_in_drop(|| GATE.lock().map_or(0, |_| 1), |late| late + 10)
    else {
        panic!("it passed a closed gate");
    };
    drop(closed);
    assert_eq!(pending.join(), Some(11));
}

#[test]
fn an_exit_with_a_failure_ends_the_waits_of_the_others() {
    let program = Program::new(|| {
        let job = Job::from_env().unwrap();
        let (channel, culprit) = (job.open_channel("test").unwrap(), setting("CULPRIT"));
        if job.rank() == culprit as usize {
            channel.finish_at_exit(|| unreachable!("the status is not 0"));
            process::exit(7);
        }
        let words = "left early, and exited with status 7";
        assert_blames::<()>(Err(wait_forever(&channel)), culprit as usize, words);
    });
    for culprit in [0, 2] {
        let mut ranks = program.run(3, &[("CULPRIT", &culprit.to_string())]);
        let culprit = ranks.remove(culprit);
        assert_eq!(culprit.status.code(), Some(7), "{}", culprit.output);
        ranks.iter().for_each(Outcome::assert_success);
    }
}

#[test]
fn the_ending_decides_the_status_and_whether_the_librarys_handlers_run() {
    extern "C" fn library_handler() {
        println!("the library's handler ran");
    }
    let program = Program::new(|| {
        let job = Job::from_env().unwrap();
        // SAFETY: the handler only prints.
        unsafe { libc::atexit(library_handler) };
        let endings = [Ending::Clean, Ending::Unfinished, Ending::Failed];
        put_off(&job, endings[setting("ENDING") as usize]);
        put_off(&job, Ending::Clean);
    });
    for (ending, status, handler_runs) in [("0", 0, true), ("1", 0, false), ("2", 1, false)] {
        let Outcome {
            status: seen,
            output,
        } = program.run(1, &[("ENDING", ending)]).remove(0);
        assert_eq!(seen.code(), Some(status), "{output}");
        assert_eq!(output.matches("the teardown ran").count(), 2, "{output}");
        assert_eq!(output.contains("handler ran"), handler_runs, "{output}");
    }
}

#[test]
fn a_teardown_goes_with_its_channel() {
    let program = Program::new(|| {
        let job = Job::from_env().unwrap();
        let channel = job.open_channel("test").unwrap();
        channel.finish_at_exit(|| Ending::Failed);
    });
    program.run(2, &[]).iter().for_each(Outcome::assert_healthy);
}

#[test]
fn a_rank_that_waits_at_its_exit_has_left_its_other_channels() {
    let program = Program::new(|| {
        let job = Job::from_env().unwrap();
        let [ending, other] = [(); 2].map(|()| Arc::new(job.open_channel("test").unwrap()));
        if job.rank() == 1 {
            let held = Arc::clone(&ending);
            let meet = move || held.exchange("finalize", &());
            ending.finish_at_exit(move || meet().map_or(Ending::Failed, |_| Ending::Clean));
            process::exit(0);
        }
        assert_blames(other.exchange("next", &()), 1, "exited");
        ending.exchange("finalize", &()).unwrap();
    });
    program.run(2, &[]).iter().for_each(Outcome::assert_success);
}
