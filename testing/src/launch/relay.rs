//! Copies the ranks' output in whole lines.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// A longer line is passed on in pieces, so that a rank cannot fill the launcher's memory.
const MAX_LINE: usize = 16 << 20;

/// Says something on standard error, which may be closed: cleaning up must go on regardless.
pub fn note(message: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("gpucomm: {message}\n").as_bytes());
}

#[derive(Clone, Copy)]
pub(super) enum Stream {
    Stdout,
    Stderr,
}

pub(super) struct Relay {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

struct Shared {
    /// `Some` when capturing. One lock serves both streams, since they often lead to one file.
    captured: Mutex<Option<Vec<u8>>>,
    finishing: AtomicBool,
}

impl Relay {
    pub(super) fn new(capture: bool) -> Self {
        let shared = Shared {
            captured: Mutex::new(capture.then(Vec::new)),
            finishing: AtomicBool::new(false),
        };
        Self {
            shared: Arc::new(shared),
            threads: Vec::new(),
        }
    }

    /// Starts to copy `pipe` to `stream`, with `tag` before each line.
    pub(super) fn attach(&mut self, pipe: OwnedFd, stream: Stream, tag: String) -> io::Result<()> {
        let shared = Arc::clone(&self.shared);
        // If our own output has closed, so does the pipe, and the rank learns it as it would alone.
        let copy = move || drop(shared.copy(pipe.into(), stream, &tag));
        self.threads.push(thread::Builder::new().spawn(copy)?);
        Ok(())
    }

    /// Passes on what the ended ranks have left in their pipes, and returns what was captured.
    pub(super) fn finish(self) -> String {
        self.shared.finishing.store(true, Ordering::Release);
        for thread in self.threads {
            let _ = thread.join();
        }
        let captured = self.shared.captured.lock();
        String::from_utf8_lossy(captured.as_deref().unwrap_or_default()).into_owned()
    }
}

impl Shared {
    fn copy(&self, mut pipe: File, stream: Stream, tag: &str) -> io::Result<()> {
        let mut partial = Vec::new();
        let mut chunk = [0; 16 << 10];
        while self.wait_for_input(&pipe) {
            let fresh = match pipe.read(&mut chunk) {
                Ok(0) => break,
                Ok(length) => &chunk[..length],
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => return Err(error),
            };
            let complete = fresh.iter().rposition(|&byte| byte == b'\n');
            let (lines, rest) = fresh.split_at(complete.map_or(0, |newline| newline + 1));
            partial.extend_from_slice(lines);
            if complete.is_some() || partial.len() > MAX_LINE {
                self.write(stream, tag, &partial)?;
                partial.clear();
            }
            partial.extend_from_slice(rest);
        }
        self.write(stream, tag, &partial)
    }

    /// False once the job is over and the pipe is empty. A daemon that a rank started may hold the
    /// other end open for ever, so the end of the file may never come.
    fn wait_for_input(&self, pipe: &File) -> bool {
        let interval = Timespec {
            tv_sec: 0,
            tv_nsec: 200_000_000,
        };
        loop {
            let finishing = self.finishing.load(Ordering::Acquire);
            match poll(&mut [PollFd::new(pipe, PollFlags::IN)], Some(&interval)) {
                Ok(0) if finishing => return false,
                Ok(0) | Err(rustix::io::Errno::INTR) => {}
                _ => return true,
            }
        }
    }

    fn write(&self, stream: Stream, tag: &str, lines: &[u8]) -> io::Result<()> {
        let mut text = Vec::with_capacity(lines.len() + tag.len() + 1);
        for line in lines.split_inclusive(|&byte| byte == b'\n') {
            text.extend_from_slice(tag.as_bytes());
            text.extend_from_slice(line);
            if !line.ends_with(b"\n") {
                text.push(b'\n');
            }
        }
        let mut captured = self.captured.lock();
        match (&mut *captured, stream) {
            (Some(captured), _) => captured.write_all(&text),
            (None, Stream::Stdout) => io::stdout().write_all(&text),
            (None, Stream::Stderr) => io::stderr().write_all(&text),
        }
    }
}
