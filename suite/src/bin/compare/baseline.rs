//! The contenders that are not written in Rust.

use std::cell::RefCell;
use std::ffi::c_int;
use std::io::{BufRead, BufReader, Lines, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result};
use cudarc::driver::sys::CUstream;
use nccl::{Communicator, Job};

use crate::timing::{Contender, on_stream};

/// `struct work` of `baseline.c`.
#[repr(C)]
struct Work {
    comm: nccl::sys::ncclComm_t,
    stream: CUstream,
    src: *const u64,
    dst: *const u64,
    tensors: usize,
    count: usize,
    calls: usize,
    peer: c_int,
}

/// The loops of `baseline.c`.
pub struct C(libloading::Library);

impl C {
    pub fn load(path: &Path) -> Result<Self> {
        // SAFETY: the library is `baseline.c`, which runs nothing when it is loaded.
        Ok(Self(unsafe { libloading::Library::new(path) }?))
    }

    /// Runs `operation` on gpucomm's own communicator and stream, so that only the caller differs.
    ///
    /// # Safety
    ///
    /// The addresses suit `operation` and `count` for as long as the contender exists.
    pub unsafe fn contender<'a>(
        &'a self,
        comm: &'a Communicator,
        operation: &'a str,
        (src, dst): (Vec<u64>, Vec<u64>),
        count: usize,
        calls: usize,
    ) -> Contender<'a> {
        on_stream("C", comm.stream(), move || {
            let (stream, peer) = (
                comm.stream().cu_stream(),
                ((comm.rank() + 1) % comm.size()) as c_int,
            );
            let (tensors, src, dst) = (src.len(), src.as_ptr(), dst.as_ptr());
            // SAFETY: every loop has this signature, and only enqueues work on these addresses.
            unsafe {
                let run = self.0.get::<unsafe extern "C" fn(&Work)>(operation)?;
                Ok(comm.with_raw(|comm| {
                    run(&Work {
                        comm,
                        stream,
                        src,
                        dst,
                        tensors,
                        count,
                        calls,
                        peer,
                    })
                })?)
            }
        })
    }
}

/// This rank's PyTorch process.
pub struct Torch(RefCell<(Child, Lines<BufReader<ChildStdout>>)>);

impl Torch {
    pub fn start(job: &Job, script: &Path) -> Result<Self> {
        let mut child = Command::new("python3")
            .arg(script)
            .args([
                job.rank().to_string(),
                job.size().to_string(),
                free_port(job)?,
            ])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let replies = BufReader::new(child.stdout.take().context("no pipe")?).lines();
        Ok(Self(RefCell::new((child, replies))))
    }

    pub fn contender(
        &self,
        operation: &str,
        tensors: usize,
        count: usize,
        calls: usize,
    ) -> Contender<'_> {
        let request = format!("{operation} {tensors} {count} {calls}\n");
        let run = move || {
            let (child, replies) = &mut *self.0.borrow_mut();
            child
                .stdin
                .as_mut()
                .context("no pipe")?
                .write_all(request.as_bytes())?;
            let mut lines = replies.map_while(Result::ok);
            lines
                .find_map(|line| line.strip_prefix("seconds ")?.parse().ok())
                .context("PyTorch ended")
        };
        ("PyTorch", Box::new(run))
    }
}

impl Drop for Torch {
    fn drop(&mut self) {
        // Waiting closes its input, which ends it.
        let _ = self.0.get_mut().0.wait();
    }
}

/// A loopback port that was free on rank 0 a moment ago.
pub fn free_port(job: &Job) -> Result<String> {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?
        .local_addr()?
        .port();
    Ok(String::from_utf8(
        job.broadcast(0, port.to_string().as_bytes())?,
    )?)
}
