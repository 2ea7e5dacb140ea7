//! Compiling and device-linking.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs, panic, thread};

use anyhow::{Context, Result};

use super::Kernel;
use super::step::{self, Outcome};
use super::tools::Tools;

/// nvcc, set up for one kernel.
pub(super) struct Nvcc<'a> {
    pub tools: &'a Tools,
    pub kernel: &'a Kernel,
    /// The folder for all but the result.
    pub work: PathBuf,
    targets: Vec<String>,
}

/// What files are compiled to.
#[derive(Clone, Copy)]
pub(super) enum Form {
    DeviceCode,
    /// Device code inside the host's, for a program or a shared library.
    Object,
}

impl<'a> Nvcc<'a> {
    pub fn new(tools: &'a Tools, kernel: &'a Kernel, out_dir: &Path, kind: &str) -> Result<Self> {
        let architectures = tools.architectures(kernel.own_architectures()?)?;
        let work = out_dir.join(format!("{}-{kind}", kernel.name));
        fs::create_dir_all(&work).with_context(|| format!("cannot make {}", work.display()))?;
        Ok(Self {
            tools,
            kernel,
            work,
            targets: architectures.into_iter().map(|it| it.flag()).collect(),
        })
    }

    /// Builds the device code alone.
    pub fn fatbin(&self, output: &Path) -> Result<Outcome> {
        let layout = (self.tools.nccl.as_ref())
            .map(|_| self.own_source("gpucomm_nccl_layout.cu", include_str!("nccl_layout.cu")));
        let (objects, mut outcome) = self.compile(Form::DeviceCode, layout.transpose()?)?;
        outcome.append(self.link(Form::DeviceCode, &objects, output)?);
        Ok(outcome)
    }

    /// Gives nvcc one of this crate's files. An unchanged one keeps its time.
    pub fn own_source(&self, name: &str, text: &str) -> Result<PathBuf> {
        let file = self.work.join(name);
        if !fs::read_to_string(&file).is_ok_and(|old| old == text) {
            fs::write(&file, text).with_context(|| format!("cannot write {}", file.display()))?;
        }
        Ok(file)
    }

    /// Compiles the kernel's files and then `extra`, several at a time. Returns them in that order.
    pub fn compile(&self, form: Form, extra: Option<PathBuf>) -> Result<(Vec<PathBuf>, Outcome)> {
        let sources = Vec::from_iter(self.kernel.sources.iter().chain(&extra));
        let object = |(at, source): (usize, &&PathBuf)| {
            let stem = source.file_stem().unwrap_or_default().display();
            self.work.join(match form {
                Form::DeviceCode => format!("{at}-{stem}.fatbin"),
                Form::Object => format!("{at}-{stem}.o"),
            })
        };
        let objects = Vec::from_iter(sources.iter().enumerate().map(object));
        let jobs = env::var("NUM_JOBS").ok().and_then(|it| it.parse().ok());
        let jobs: usize = jobs.unwrap_or(1).max(1);
        let (workers, queue) = (
            jobs.min(sources.len()),
            Mutex::new(sources.iter().zip(&objects)),
        );
        let work = || {
            let next = || queue.lock().ok()?.next();
            let compile = |(source, object): (&&PathBuf, &PathBuf)| {
                self.compile_one(form, source, object, jobs / workers)
            };
            std::iter::from_fn(next)
                .map(compile)
                .collect::<Result<Vec<_>>>()
        };
        let done = thread::scope(|scope| {
            let threads = Vec::from_iter((0..workers).map(|_| scope.spawn(work)));
            let joined = threads.into_iter().map(|thread| thread.join());
            Vec::from_iter(joined.map(|it| it.unwrap_or_else(|cause| panic::resume_unwind(cause))))
        });
        let mut outcome = Outcome::default();
        for each in done {
            each?.into_iter().for_each(|one| outcome.append(one));
        }
        Ok((objects, outcome))
    }

    fn compile_one(
        &self,
        form: Form,
        source: &Path,
        object: &Path,
        threads: usize,
    ) -> Result<Outcome> {
        let (mut nvcc, rule) = (self.command(form), object.with_extension("d"));
        nvcc.arg(match form {
            Form::DeviceCode => "--relocatable-device-code=true",
            Form::Object => "--device-c",
        });
        if self.targets.len() > 1 {
            nvcc.arg(format!("--threads={threads}"));
        }
        let mut flags = self.kernel.flags.iter().filter_map(|flag| flag.to_str());
        let sets_dialect = |flag: &str| flag.starts_with("-std") || flag.starts_with("--std");
        if !flags.any(sets_dialect) {
            nvcc.arg("--std=c++17");
        }
        // The kernel's folders come first, as they would in its own project.
        nvcc.args(&self.kernel.flags);
        for dir in self.tools.include_dirs() {
            nvcc.arg("-I").arg(dir);
        }
        nvcc.args(["-MD", "-MF"]).arg(&rule);
        nvcc.arg(source).arg("-o").arg(object);
        let what = format!("compile {}", source.display());
        let inputs = || prerequisites(&fs::read_to_string(&rule).ok()?);
        step::make(&what, &mut nvcc, (object, &self.work), inputs)
    }

    /// Device-links `objects`, with NVSHMEM if it is used.
    pub fn link(&self, form: Form, objects: &[PathBuf], output: &Path) -> Result<Outcome> {
        let archive = self.tools.nvshmem.iter().map(|it| &it.device_archive);
        let mut inputs = Vec::from_iter(objects.iter().chain(archive).cloned());
        let mut nvcc = self.command(form);
        nvcc.arg("--device-link");
        if let Some(dir) = &self.tools.toolkit.lib_dir {
            nvcc.arg("-L").arg(dir);
        }
        nvcc.args(&inputs).args(&self.kernel.link_flags);
        nvcc.arg("-o").arg(output);
        inputs.extend(self.kernel.link_files());
        let what = format!("link {}", self.kernel.name);
        step::make(&what, &mut nvcc, (output, &self.work), || {
            Some(inputs.clone())
        })
    }

    fn command(&self, form: Form) -> Command {
        let mut nvcc = Command::new(&self.tools.nvcc);
        nvcc.args(&self.targets).arg(match form {
            Form::DeviceCode => "--fatbin",
            Form::Object => "--compiler-options=-fPIC,-O2",
        });
        nvcc
    }
}

/// The files that a make rule depends on.
pub(super) fn prerequisites(rule: &str) -> Option<Vec<PathBuf>> {
    let (_target, list) = rule.split_once(": ")?;
    // Make splits words as a shell does, except that quotes mean nothing to it.
    let words = shlex::split(&list.replace('\'', r"\'").replace('"', r#"\""#))?;
    let files = words.into_iter().filter(|word| !word.is_empty());
    Some(files.map(PathBuf::from).collect())
}
