//! The ranks' input and output.

use std::io::{Read, Write};

use crate::*;

#[test]
fn lines_stay_whole() {
    // Each line is written in pieces, and is longer than a pipe holds.
    let script = "for line in 1 2 3; do for piece in 1 2 3; do printf %040000d 0 | tr 0 $GPUCOMM_RANK; done; echo; done";
    let (code, lines, _) = finish(&mut run("-n 4", script));
    let expected: Vec<_> = (0..12)
        .map(|line| (line / 3).to_string().repeat(120_000))
        .collect();
    assert_eq!(code, 0);
    assert!(lines == expected);
}

#[test]
fn tags_mark_both_streams_and_an_unfinished_line() {
    let (_, lines, errors) = finish(&mut run("-n 2 --tag", "echo oops >&2; printf 'a\\nb'"));
    assert_eq!(lines, ["[0] a", "[0] b", "[1] a", "[1] b"]);
    assert!(
        errors.contains("[0] oops\n") && errors.contains("[1] oops\n"),
        "{errors}"
    );
}

#[test]
fn bytes_that_are_not_text_pass_unchanged() {
    assert_eq!(
        run("-n 1", r"printf '\377\000\n'").output().unwrap().stdout,
        b"\xff\0\n"
    );
}

#[test]
fn only_rank_0_gets_the_input() {
    let (mut job, _) = start(run("-n 2 --tag", "cat").stdin(Stdio::piped()), 0);
    job.stdin.take().unwrap().write_all(b"hello\n").unwrap();
    assert_eq!(summarize(job.wait_with_output().unwrap()).1, ["[0] hello"]);
}

#[test]
fn a_job_ends_when_its_reader_goes() {
    let (mut job, _) = start(&mut run("-n 2", "exec yes"), 1);
    drop(job.stdout.take());
    assert_eq!(job.wait().unwrap().code(), Some(141));
}

#[test]
fn no_byte_is_added_to_a_line_that_never_ends() {
    for (ranks, bytes) in [(1, 3), (2, 3), (1, 20_000_000), (2, 20_000_000)] {
        let script = format!("head -c {bytes} /dev/zero");
        let output = run(&format!("-n {ranks}"), &script).output().unwrap();
        assert!(output.status.success() && output.stdout == vec![0; ranks * bytes]);
    }
}

#[test]
fn a_progress_bar_shows_as_it_is_drawn() {
    // Rank 0 draws no further until it has had a line of input.
    let script = r"[ $GPUCOMM_RANK = 0 ] || exit 0
        printf '\r10%%'; read _; printf '\r20%%'; read _; printf '\r\n'";
    for (options, frames) in [
        ("-n 1", ["\r10%", "\r20%"]),
        ("-n 2", ["\r10%", "\r20%"]),
        ("-n 2 --tag", ["[0] \r[0] 10%", "\r[0] 20%"]),
    ] {
        let mut command = run(&format!("{options} --timeout 60"), script);
        let (mut job, _) = start(command.stdin(Stdio::piped()), 0);
        for frame in frames {
            let mut shown = vec![0; frame.len()];
            job.stdout.as_mut().unwrap().read_exact(&mut shown).unwrap();
            assert_eq!(str::from_utf8(&shown), Ok(frame));
            job.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
        }
        let output = job.wait_with_output().unwrap();
        assert!(output.status.success() && output.stdout == b"\r\n");
    }
}

#[test]
fn output_that_cannot_be_written_fails_the_job() {
    let full = || fs::File::options().write(true).open("/dev/full").unwrap();
    for (options, script) in [("-n 1", "echo result"), ("-n 2 --keep-going", "printf x")] {
        let (code, _, errors) = finish(run(options, script).stdout(full()));
        assert_eq!(code, 1);
        let words = "cannot write to standard output: No space left";
        assert!(errors.contains(words), "{errors}");
    }
    assert_eq!(finish(run("-n 1", "echo oops >&2").stderr(full())).0, 1);
}

#[test]
fn the_report_of_a_failure_begins_on_a_new_line() {
    let (_, _, errors) = finish(&mut run("-n 1", "printf 50%% >&2; exit 3"));
    assert!(errors.starts_with("50%\ngpucomm: rank 0"), "{errors}");
}
