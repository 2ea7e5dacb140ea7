//! A non-blocking TCP connection that carries length-prefixed messages.

use std::{
    collections::VecDeque,
    io::{self, ErrorKind, IoSlice, Read},
    net::SocketAddr,
    os::fd::AsRawFd,
    sync::Arc,
};

use mio::{Interest, Registry, Token, net::TcpStream};
use serde::{Serialize, de::DeserializeOwned};
use socket2::SockRef;

use crate::process::CloseOnFork;

const HEADER: usize = size_of::<u32>();

/// The longest message from a peer that has not been admitted.
const STRANGER_LIMIT: usize = 2048;

/// The longest message from a rank of the job.
const MEMBER_LIMIT: usize = 65 << 20;

/// An encoded message. Clones share the bytes, so a broadcast is stored once.
#[derive(Clone)]
pub(crate) struct Frame(Arc<Vec<u8>>);

impl Frame {
    pub fn new(message: &impl Serialize) -> Self {
        let mut bytes = postcard::to_extend(message, vec![0; HEADER])
            .expect("messages are plain data, and a vector has room");
        let length = u32::try_from(bytes.len() - HEADER).unwrap_or(u32::MAX);
        bytes[..HEADER].copy_from_slice(&length.to_le_bytes());
        Self(Arc::new(bytes))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// Decodes the first message of `input`, and gives the number of bytes that it took.
    pub fn decode<T: DeserializeOwned>(
        input: &[u8],
        limit: usize,
    ) -> io::Result<Option<(T, usize)>> {
        let Some((header, rest)) = input.split_first_chunk() else {
            return Ok(None);
        };
        let length = u32::from_le_bytes(*header) as usize;
        let invalid = || io::Error::new(ErrorKind::InvalidData, "it sent a malformed message");
        if length > limit {
            return Err(invalid());
        }
        match rest.get(..length).map(postcard::take_from_bytes) {
            None => Ok(None),
            Some(Ok((message, []))) => Ok(Some((message, HEADER + length))),
            Some(_) => Err(invalid()),
        }
    }
}

pub(crate) struct Connection {
    _close_on_fork: CloseOnFork,
    stream: TcpStream,
    limit: usize,
    input: Vec<u8>,
    consumed: usize,
    bytes_read: u64,
    output: VecDeque<Frame>,
    written: usize,
}

impl Connection {
    /// Starts to connect. A refusal may show only in a later `receive`.
    pub fn open(address: SocketAddr, registry: &Registry) -> io::Result<Self> {
        Self::new(TcpStream::connect(address)?, registry)
    }

    pub fn new(mut stream: TcpStream, registry: &Registry) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        let token = Token(stream.as_raw_fd() as usize);
        registry.register(&mut stream, token, Interest::READABLE | Interest::WRITABLE)?;
        Ok(Self {
            _close_on_fork: CloseOnFork::new(&stream),
            stream,
            limit: STRANGER_LIMIT,
            input: Vec::new(),
            consumed: 0,
            bytes_read: 0,
            output: VecDeque::new(),
            written: 0,
        })
    }

    pub fn token(&self) -> Token {
        Token(self.stream.as_raw_fd() as usize)
    }

    /// The local and the remote address.
    pub fn ends(&self) -> io::Result<(SocketAddr, SocketAddr)> {
        Ok((self.stream.local_addr()?, self.stream.peer_addr()?))
    }

    /// Lifts the size limit for strangers.
    pub fn trust(&mut self) {
        self.limit = MEMBER_LIMIT;
    }

    /// Queues a message for `flush`.
    pub fn send(&mut self, frame: Frame) {
        self.output.push_back(frame);
    }

    pub fn send_now(&mut self, frame: Frame) {
        self.send(frame);
        self.flush();
    }

    pub fn bytes_read(&self) -> u64 {
        self.bytes_read
    }

    /// Writes as much as the socket takes. A broken connection is left for `receive` to report,
    /// after whatever the peer said last.
    pub fn flush(&mut self) {
        while !self.output.is_empty() {
            let mut slices: Vec<_> = self
                .output
                .iter()
                .take(64)
                .map(|frame| IoSlice::new(frame.bytes()))
                .collect();
            slices[0].advance(self.written);
            // The host program may not ignore SIGPIPE, as Rust's `main` does.
            match SockRef::from(&self.stream).send_vectored_with_flags(&slices, libc::MSG_NOSIGNAL)
            {
                Ok(count) => self.written += count,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(_) => {
                    self.output.clear();
                    self.written = 0;
                }
            }
            while let Some(frame) = self.output.front()
                && self.written >= frame.0.len()
            {
                self.written -= frame.0.len();
                self.output.pop_front();
            }
        }
    }

    /// The next message, or `None` once the socket has run dry. A close is an error.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        loop {
            if let Some((message, length)) =
                Frame::decode(&self.input[self.consumed..], self.limit)?
            {
                self.consumed += length;
                if self.consumed == self.input.len() {
                    (self.input, self.consumed) = (Vec::new(), 0);
                }
                return Ok(Some(message));
            }
            self.input.drain(..std::mem::take(&mut self.consumed));
            let mut chunk = [0; 8192];
            match self.stream.read(&mut chunk) {
                Ok(0) => return Err(io::Error::new(ErrorKind::UnexpectedEof, "it hung up")),
                Ok(count) => {
                    self.input.extend_from_slice(&chunk[..count]);
                    self.bytes_read += count as u64;
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) => return Err(error),
            }
        }
    }
}
