//! `--share-gpu`, on the simulator's GPUs and with a script in place of the MPS daemon.

use std::os::unix::fs::PermissionsExt;

use gpucomm_simulator::Simulator;

use crate::*;

/// Starts a daemon with `-d`, ends it on `quit`, and notes both in `$MPS_RECORD`.
const MPS_CONTROL: &str = r#"#!/bin/sh
if [ "$1" = -d ]; then
    [ -z "$MPS_BROKEN" ] || { echo "$MPS_BROKEN"; exit 1; }
    setsid sleep 600 &
    echo $! | tee "$CUDA_MPS_PIPE_DIRECTORY/pid" >> "$MPS_RECORD"
elif [ "$(cat)" = quit ]; then
    kill "$(cat "$CUDA_MPS_PIPE_DIRECTORY/pid")" && echo quit >> "$MPS_RECORD"
fi
"#;

struct Host {
    simulator: Simulator,
    programs: TempDir,
    temporary: TempDir,
}

impl Host {
    fn new() -> Self {
        let programs = TempDir::new().unwrap();
        let control = programs.path().join("nvidia-cuda-mps-control");
        // Written by a child: a descriptor of ours could leak into another test's fork, and a file
        // that is open for writing cannot be run.
        let mut write = Command::new("sh");
        write
            .args(["-c", r#"printf %s "$1" > "$0""#])
            .arg(&control)
            .arg(MPS_CONTROL);
        assert!(write.status().unwrap().success());
        fs::set_permissions(control, fs::Permissions::from_mode(0o755)).unwrap();
        Self {
            simulator: Simulator::install().unwrap(),
            programs,
            temporary: TempDir::with_prefix("with space").unwrap(),
        }
    }

    fn run(&self, options: &str, script: &str) -> Command {
        let path = format!(
            "{}:{}",
            self.programs.path().display(),
            std::env::var("PATH").unwrap()
        );
        let mut command = run(&format!("--share-gpu {options}"), script);
        command
            .envs(self.simulator.env())
            .env("CUDA_VISIBLE_DEVICES", "2,0")
            .env("PATH", path)
            .env("TMPDIR", self.temporary.path())
            .env("MPS_RECORD", self.programs.path().join("record"));
        command
    }

    fn record(&self) -> Vec<String> {
        let record = fs::read_to_string(self.programs.path().join("record"));
        record
            .unwrap_or_default()
            .lines()
            .map(String::from)
            .collect()
    }

    fn is_clean(&self) -> bool {
        matches!(&self.record()[..], [daemon, quit] if quit == "quit" && !is_running(daemon))
            && is_empty(self.temporary.path())
    }
}

#[test]
fn ranks_get_one_gpu_their_own_host_ids_and_equal_shares() {
    let host = Host::new();
    let script = r#"test -f "$CUDA_MPS_PIPE_DIRECTORY/pid" &&
        echo $NCCL_HOSTID $CUDA_MPS_ACTIVE_THREAD_PERCENTAGE $NCCL_SOCKET_IFNAME $GPUCOMM_SHARE_GPU $CUDA_VISIBLE_DEVICES"#;
    let gpu_2 = "GPU-00000002-6770-7563-6f6d-6d2d73696d21";
    let (code, lines, errors) = finish(&mut host.run("-n 3", script));
    assert_eq!((code, errors.as_str()), (0, ""));
    assert_eq!(
        lines,
        [0, 1, 2].map(|rank| format!("gpucomm-rank-{rank} 33 lo 1 {gpu_2}"))
    );
    assert!(host.is_clean());
}

#[test]
fn ranks_of_another_launcher_get_the_same() {
    let script = "for rank in 0 1; do OMPI_COMM_WORLD_LOCAL_SIZE=4 printenv NCCL_HOSTID CUDA_MPS_ACTIVE_THREAD_PERCENTAGE; done";
    let host = Host::new();
    let (code, lines, errors) = finish(&mut host.run("", script));
    assert_eq!((code, errors.as_str()), (0, ""));
    assert_eq!(lines[..2], ["25", "25"]);
    assert_ne!(lines[2], lines[3]);
    assert!(host.is_clean());
}

/// Stands for an NCCL of the given release, and prints what the plugin says of three variables.
const ASK_PLUGIN: &str = r#"
#include <stdio.h>
#include <stdlib.h>
extern struct {
    const char *name;
    int (*init)(unsigned char, unsigned char, unsigned char, const char *);
    int (*finalize)(void);
    const char *(*get)(const char *);
} ncclEnvPlugin_v1;
static const char *get(const char *name) { return ncclEnvPlugin_v1.get(name) ?: "-"; }
int main(int count, char **words) {
    ncclEnvPlugin_v1.init(2, atoi(words[1]), atoi(words[2]), "");
    printf("%s %s %s %s\n", words[2], get("NCCL_HOSTID"), get("NCCL_MULTI_RANK_GPU_ENABLE"), get("NCCL_MAX_CTAS"));
}"#;

#[test]
fn ranks_are_one_host_from_the_first_release_that_allows_it() {
    let host = Host::new();
    let script = r#"printf %s "$SOURCE" | cc -x c - -x none "$NCCL_ENV_PLUGIN" -o "$ASK" &&
        "$ASK" 30 2 && "$ASK" 30 3 && NCCL_MAX_CTAS=9 "$ASK" 32 7"#;
    let mut command = host.run("-n 1", script);
    command.env("ASK", host.programs.path().join("ask"));
    let (code, lines, errors) = finish(command.env("SOURCE", ASK_PLUGIN));
    assert_eq!(code, 0, "{errors}");
    assert_eq!(lines, ["2 gpucomm-rank-0 - -", "3 - 1 4", "7 - 1 9"]);
    assert!(host.is_clean());
}

#[test]
fn sockets_and_a_plugin_of_the_user_leave_ours_out() {
    let (host, script) = (Host::new(), "echo ${NCCL_ENV_PLUGIN:-unset}");
    assert_eq!(finish(&mut host.run("-n 1 --sockets", script)).1, ["unset"]);
    let mut command = host.run("-n 1", script);
    assert_eq!(finish(command.env("NCCL_ENV_PLUGIN", "own")).1, ["own"]);
}

#[test]
fn the_daemon_is_stopped_after_a_failure() {
    let host = Host::new();
    assert_eq!(finish(&mut host.run("-n 2", "exit 5")).0, 5);
    assert!(host.is_clean());
}

#[test]
fn the_daemon_is_stopped_after_any_signal() {
    for sent in [Signal::INT, Signal::KILL] {
        let host = Host::new();
        let (mut job, _) = start(&mut host.run("-n 2", "echo ready; exec sleep 600"), 2);
        assert!(is_running(&host.record()[0]));
        signal(&job, sent);
        job.wait().unwrap();
        eventually(|| host.is_clean());
    }
}

#[test]
fn without_mps_it_runs_and_says_what_is_unavailable() {
    for (options, reason) in [("-n 2 --no-mps", "as asked"), ("-n 2", "out of order")] {
        let host = Host::new();
        let mut command = host.run(options, "echo ${CUDA_MPS_PIPE_DIRECTORY:-none}");
        let (code, lines, errors) = finish(command.env("MPS_BROKEN", "out of order"));
        assert_eq!((code, lines), (0, vec!["none".to_owned(); 2]));
        assert!(
            errors.contains(reason) && errors.contains("NVSHMEM's reductions"),
            "{errors}"
        );
        assert!(host.record().is_empty() && is_empty(host.temporary.path()));
    }
}

#[test]
fn sharing_needs_a_gpu() {
    let (code, lines, errors) = finish(&mut run("-n 2 --share-gpu", "echo started"));
    assert_eq!((code, lines.len()), (2, 0));
    assert!(errors.contains("--share-gpu needs a GPU"), "{errors}");
}
