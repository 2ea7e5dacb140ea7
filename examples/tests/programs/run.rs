//! Runs a program of this workspace on the simulator. The tests in `suite/` use this file too.

use std::path::Path;
use std::process::Command;

/// The status and the output of a run.
#[derive(Debug)]
pub struct Run {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Runs `line`, which is `[NAME=VALUE]... PROGRAM [ARGUMENT]...`, under `gpucomm run --simulate`
/// with `options`. The programs of this workspace come first on the path.
pub fn simulate(options: &str, line: &str) -> Run {
    simulate_command(options, line.split_whitespace())
}

/// The same, for words that may hold spaces.
pub fn simulate_command<'a>(options: &str, words: impl IntoIterator<Item = &'a str>) -> Run {
    let folder = Path::new(crate::A_PROGRAM).parent().unwrap();
    let output = Command::new(folder.join("gpucomm"))
        .args(["run", "--simulate", "--timeout", "400"])
        .args(options.split_whitespace())
        .args(["--", "env"])
        .args(words)
        .env(
            "PATH",
            format!("{}:{}", folder.display(), std::env::var("PATH").unwrap()),
        )
        .output()
        .expect("gpucomm is built, as it is by `cargo test --workspace`");
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    Run {
        code: output.status.code(),
        stdout,
        stderr,
    }
}

impl Run {
    #[track_caller]
    pub fn printed(&self, lines: &[&str]) -> &Self {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        for line in lines {
            assert!(
                self.stdout.lines().any(|it| it == *line),
                "no {line:?} in {self:?}"
            );
        }
        self
    }
}
