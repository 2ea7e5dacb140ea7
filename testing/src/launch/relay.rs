//! Copies the ranks' output, on one thread.
//!
//! Text waits until its line is complete, so that ranks do not cut into each other's lines. A line
//! that is redrawn with `\r` may never be complete, so it waits only a moment.

use std::collections::BTreeSet;
use std::io::{self, PipeWriter};
use std::os::fd::OwnedFd;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::retry_on_intr;

use super::sink::{Sink, Source};

/// A longer line is passed on in pieces, so that a rank cannot fill the launcher's memory.
const MAX_LINE: usize = 16 << 20;

/// The time between two showings of the lines that are being redrawn.
const FRAME: Duration = Duration::from_millis(50);

/// The event that says that the job is over. Any other is the index of a pipe.
const OVER: u64 = u64::MAX;

/// One output stream of one process.
pub(super) struct Pipe {
    /// `None` once it is closed.
    reader: Option<OwnedFd>,
    source: Source,
    pending: Vec<u8>,
    /// Whether the unfinished line has had a `\r`.
    is_redrawn: bool,
}

impl Pipe {
    pub(super) fn new(reader: impl Into<OwnedFd>, source: Source) -> Self {
        Self {
            reader: Some(reader.into()),
            source,
            pending: Vec::new(),
            is_redrawn: false,
        }
    }

    /// Takes new text, and gives the length of the lines that are now complete.
    fn push(&mut self, text: &[u8]) -> usize {
        let newline = text.iter().rposition(|&byte| byte == b'\n');
        let rest = &text[newline.map_or(0, |at| at + 1)..];
        self.is_redrawn = rest.contains(&b'\r') || self.is_redrawn && newline.is_none();
        self.pending.extend_from_slice(text);
        newline.map_or(0, |_| self.pending.len() - rest.len())
    }
}

pub(super) struct Relay {
    /// Closing it says that the job is over.
    running: PipeWriter,
    thread: JoinHandle<Sink>,
}

impl Relay {
    /// Without `keeps_lines_whole`, all text is passed on as it comes.
    pub(super) fn start(pipes: Vec<Pipe>, sink: Sink, keeps_lines_whole: bool) -> io::Result<Self> {
        let (poller, (over, running)) = (epoll::create(CreateFlags::CLOEXEC)?, io::pipe()?);
        epoll::add(&poller, &over, EventData::new_u64(OVER), EventFlags::IN)?;
        for (reader, index) in pipes.iter().flat_map(|pipe| &pipe.reader).zip(0..) {
            epoll::add(&poller, reader, EventData::new_u64(index), EventFlags::IN)?;
        }
        let copier = Copier {
            poller,
            pipes,
            sink,
            longest_held: if keeps_lines_whole { MAX_LINE } else { 0 },
            redrawn: BTreeSet::new(),
        };
        let thread = thread::Builder::new().spawn(move || {
            let _over = over;
            copier.run()
        })?;
        Ok(Self { running, thread })
    }

    /// Passes on what the ended ranks have left in their pipes.
    pub(super) fn finish(self) -> Sink {
        drop(self.running);
        (self.thread.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

struct Copier {
    poller: OwnedFd,
    pipes: Vec<Pipe>,
    sink: Sink,
    longest_held: usize,
    /// The pipes whose unfinished line is shown in the next frame.
    redrawn: BTreeSet<usize>,
}

impl Copier {
    /// Ends once the job is over and the pipes are empty. A daemon that a rank started may hold one
    /// open for ever, so the end of the file may never come.
    fn run(mut self) -> Sink {
        let (mut events, mut chunk) = (Vec::with_capacity(256), vec![0; 64 << 10]);
        let mut last_frame = Instant::now();
        loop {
            let pause = Timespec::try_from(FRAME).ok();
            let pause = pause.filter(|_| !self.redrawn.is_empty());
            events.clear();
            // The only error of a valid poller is an interruption.
            let _ = epoll::wait(&self.poller, spare_capacity(&mut events), pause.as_ref());
            if self.redrawn.is_empty() {
                last_frame = Instant::now();
            }
            match events[..] {
                [only] if only.data.u64() == OVER => break,
                _ => (events.iter().map(|event| event.data.u64()))
                    .filter(|&index| index != OVER)
                    .for_each(|index| self.read(index as usize, &mut chunk)),
            }
            if last_frame.elapsed() >= FRAME {
                while let Some(index) = self.redrawn.pop_first() {
                    self.pass_on(index, self.pipes[index].pending.len());
                }
            }
        }
        (0..self.pipes.len()).for_each(|index| self.drain(index));
        self.sink
    }

    fn read(&mut self, index: usize, chunk: &mut [u8]) {
        let pipe = &mut self.pipes[index];
        let Some(reader) = &pipe.reader else {
            return;
        };
        let Ok(length @ 1..) = retry_on_intr(|| rustix::io::read(reader, &mut *chunk)) else {
            return self.drain(index);
        };
        let mut due = pipe.push(&chunk[..length]);
        if pipe.pending.len() - due > self.longest_held {
            due = pipe.pending.len();
        }
        if pipe.is_redrawn {
            self.redrawn.insert(index);
        } else {
            self.redrawn.remove(&index);
        }
        self.pass_on(index, due);
    }

    /// If our own output fails, the pipe closes, and the rank learns of it at its next write.
    fn pass_on(&mut self, index: usize, length: usize) {
        let pipe = &mut self.pipes[index];
        if self.sink.write(&pipe.source, &pipe.pending[..length]) {
            pipe.pending.drain(..length);
        } else {
            self.close(index);
        }
    }

    fn drain(&mut self, index: usize) {
        self.pass_on(index, self.pipes[index].pending.len());
        self.sink.end_tagged_line_of(&self.pipes[index].source);
        self.close(index);
    }

    fn close(&mut self, index: usize) {
        self.pipes[index].pending = Vec::new();
        if let Some(reader) = self.pipes[index].reader.take() {
            // A child that another thread has forked may keep it open, and so in the poller.
            let _ = epoll::delete(&self.poller, reader);
        }
    }
}
