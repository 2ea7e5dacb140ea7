//! What the tests of the `-sys` crates share.

use std::ffi::CString;
use std::fmt::Debug;
use std::process::Command;
use std::{env, fs, ptr};

use anyhow::{Result, ensure};
use gpucomm_locate::{Component, Loaded, Version};

use super::Headers;

/// The host's C compiler, outside a build script.
pub fn compiler_for_tests() -> cc::Build {
    let host = format!("{}-unknown-linux-gnu", env::consts::ARCH);
    let mut build = cc::Build::new();
    build
        .host(&host)
        .target(&host)
        .opt_level(0)
        .cargo_metadata(false)
        .cargo_warnings(false);
    build
}

/// The release and the folder of each of a library's wheels, named like `cu13-2.28.9`.
pub fn wheels_for_tests(library: &str, names: [&str; 3]) -> [(Version, String); 3] {
    let root = env::var("GPUCOMM_TEST_WHEELS").expect("GPUCOMM_TEST_WHEELS is not set");
    names.map(|name| {
        let version = name.split_once('-').unwrap().1.parse().unwrap();
        (
            version,
            format!("{root}/nvidia-{library}-{name}/nvidia/{library}"),
        )
    })
}

/// Runs the calling test again for each wheel, since a process loads one copy. In those runs it
/// returns the release that should load, and in the first run nothing.
pub fn in_each_wheel(component: Component, wheels: &[(Version, String)]) -> Option<String> {
    if let Ok(expected) = env::var("EXPECTED_RELEASE") {
        return Some(expected);
    }
    for (version, home) in wheels {
        let output = Command::new(env::current_exe().unwrap())
            .args([
                "--exact",
                std::thread::current().name().unwrap(),
                "--ignored",
            ])
            .env("EXPECTED_RELEASE", version.to_string())
            .env(component.variable("LIB_DIR"), format!("{home}/lib"))
            .output()
            .unwrap();
        let printed = String::from_utf8_lossy(&output.stdout);
        assert!(printed.contains("1 passed"), "{version}: {printed}");
    }
    None
}

/// Asserts that `library` exports just those of `functions` that its release should have.
pub fn assert_exports(library: &Loaded, functions: &[(&str, Version)]) {
    for &(name, since) in functions {
        let exported = library.symbol(&CString::new(name).unwrap()).is_some();
        assert_eq!(
            exported,
            since <= library.version(),
            "{name} is listed from {since}"
        );
    }
}

impl Headers {
    /// Checks that `ours` has the fields that the macro `initializer` gives a `c_type`, except for
    /// those beyond the C struct's end. The fields in `ignored` may differ.
    ///
    /// # Safety
    ///
    /// Every bit pattern is a valid `T`.
    pub unsafe fn check_initializer<T: Copy + Debug>(
        &self,
        c_type: &str,
        initializer: &str,
        ours: T,
        ignored: &[&str],
    ) -> Result<()> {
        let (source, program) = (
            self.wrapper().with_file_name("initializer.c"),
            self.wrapper().with_file_name("initializer"),
        );
        let code = format!(
            "#include <stdio.h>\n#include \"wrapper.h\"\nstatic {c_type} value = {initializer};
            int main(void) {{ return fwrite(&value, sizeof value, 1, stdout) != 1; }}"
        );
        fs::write(&source, code)?;
        let mut compiler = compiler_for_tests().try_get_compiler()?.to_command();
        let compiled = compiler
            .args(self.flags()?)
            .arg(&source)
            .arg("-o")
            .arg(&program)
            .output()?;
        ensure!(
            compiled.status.success(),
            "{}",
            String::from_utf8_lossy(&compiled.stderr)
        );
        let bytes = Command::new(program).output()?.stdout;
        ensure!(
            (1..=size_of::<T>()).contains(&bytes.len()),
            "{c_type} has {} bytes in C",
            bytes.len()
        );

        let mut theirs = ours;
        // SAFETY: the bytes fit in a `T`, and the caller vouches that any bytes will do.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), (&raw mut theirs).cast(), bytes.len()) };
        let fields = |value: T| {
            let is_ignored = |line: &str| {
                ignored
                    .iter()
                    .any(|field| line.trim_start().starts_with(&format!("{field}:")))
            };
            format!("{value:#?}")
                .lines()
                .filter(|line| !is_ignored(line))
                .collect::<String>()
        };
        ensure!(
            fields(ours) == fields(theirs),
            "{initializer} gives {theirs:?}, and the constructor {ours:?}"
        );
        Ok(())
    }
}
