//! Where the ranks' output ends up, and the tags before its lines.

use std::io::{self, ErrorKind, Write};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use super::outcome::Failure;

/// Says something on standard error, which may be closed: cleaning up must go on regardless.
pub fn note(message: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("gpucomm: {message}\n").as_bytes());
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stream {
    Stdout,
    Stderr,
}

/// Who has written some text. Without a tag, no byte is added to it.
#[derive(Clone, PartialEq)]
pub(super) struct Source {
    pub stream: Stream,
    pub tag: String,
}

/// One serves both streams, since they often lead to one file.
pub(super) struct Sink {
    /// `Some` when capturing.
    pub captured: Option<Vec<u8>>,
    /// The first write that has failed.
    pub failure: Option<Failure>,
    /// Who wrote the last byte, and that byte, unless it ended a line.
    unfinished: Option<(Source, u8)>,
}

impl Sink {
    pub(super) fn new(capture: bool) -> Self {
        Self {
            captured: capture.then(Vec::new),
            failure: None,
            unfinished: None,
        }
    }

    /// Returns whether the text could be written.
    pub(super) fn write(&mut self, source: &Source, text: &[u8]) -> bool {
        let Some(&last) = text.last() else {
            return true;
        };
        let is_written = if source.tag.is_empty() {
            self.emit(source.stream, text)
        } else {
            let own_line = self.unfinished.take_if(|(writer, _)| writer == source);
            self.end_line();
            let previous = own_line.map_or(b'\n', |(_, byte)| byte);
            self.emit(source.stream, &tagged(&source.tag, previous, text))
        };
        self.unfinished = (last != b'\n').then(|| (source.clone(), last));
        is_written
    }

    /// For a source that has no more to say.
    pub(super) fn end_tagged_line_of(&mut self, source: &Source) {
        if !source.tag.is_empty() {
            self.end_line_if(|writer| writer == source);
        }
    }

    /// Lets the launcher's own messages begin on a new line.
    pub(super) fn end_error_line(&mut self) {
        self.end_line_if(|writer| writer.stream == Stream::Stderr);
    }

    fn end_line(&mut self) {
        self.end_line_if(|_| true);
    }

    fn end_line_if(&mut self, picks: impl FnOnce(&Source) -> bool) {
        if let Some((writer, _)) = self.unfinished.take_if(|(writer, _)| picks(writer)) {
            self.emit(writer.stream, b"\n");
        }
    }

    fn emit(&mut self, stream: Stream, text: &[u8]) -> bool {
        let result = match &mut self.captured {
            Some(captured) => captured.write_all(text),
            None => write_unbuffered(stream, text),
        };
        let Err(error) = result else {
            return true;
        };
        let stream = match stream {
            Stream::Stdout => "standard output",
            Stream::Stderr => "standard error",
        };
        self.failure
            .get_or_insert(Failure::Output { stream, error });
        false
    }
}

/// Puts `tag` before each line, and before each redrawing of one. `previous` came before `text`.
fn tagged(tag: &str, mut previous: u8, text: &[u8]) -> Vec<u8> {
    let mut tagged = Vec::with_capacity(text.len() + tag.len());
    for piece in text.split_inclusive(|byte| b"\r\n".contains(byte)) {
        if previous == b'\n' || previous == b'\r' && !b"\r\n".contains(&piece[0]) {
            tagged.extend_from_slice(tag.as_bytes());
        }
        tagged.extend_from_slice(piece);
        previous = piece[piece.len() - 1];
    }
    tagged
}

fn write_unbuffered(stream: Stream, mut text: &[u8]) -> io::Result<()> {
    let file = match stream {
        Stream::Stdout => rustix::stdio::stdout(),
        Stream::Stderr => rustix::stdio::stderr(),
    };
    while !text.is_empty() {
        match rustix::io::write(file, text) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(length) => text = &text[length..],
            Err(Errno::INTR) => {}
            // Another program that shares the file may have made it non-blocking.
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&file, PollFlags::OUT)], None),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
