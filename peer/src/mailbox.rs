//! Passing a file descriptor to the other ranks of a host.
//!
//! Any process can see a mailbox and send to it, but none can read from it. So descriptors are pushed,
//! never served, and a message counts only if it has the secret that the ranks were told.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Address {
    name: u64,
    secret: [u8; 16],
}

impl Address {
    fn socket(&self) -> io::Result<SocketAddrUnix> {
        let name = format!("gpucomm-peer-{:016x}", self.name);
        Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?)
    }
}

/// Nothing here waits: the kernel queues a message for each of the ranks.
pub(crate) struct Mailbox {
    socket: OwnedFd,
    pub address: Address,
}

impl Mailbox {
    pub fn open() -> io::Result<Self> {
        let (name, mut secret) = (getrandom::u64()?, [0; 16]);
        getrandom::fill(&mut secret)?;
        let (address, flags) = (
            Address { name, secret },
            SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        );
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None)?;
        net::bind(&socket, &address.socket()?)?;
        Ok(Self { socket, address })
    }

    pub fn send(&self, to: &Address, sender: u8, file: BorrowedFd<'_>) -> io::Result<()> {
        let (mut space, files) = (
            [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))],
            [file],
        );
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        let parts = [
            IoSlice::new(&to.secret),
            IoSlice::new(std::slice::from_ref(&sender)),
        ];
        net::sendmsg_addr(
            &self.socket,
            &to.socket()?,
            &parts,
            &mut control,
            SendFlags::empty(),
        )?;
        Ok(())
    }

    /// The next descriptor that has arrived, and its sender.
    pub fn receive(&self) -> io::Result<(u8, OwnedFd)> {
        loop {
            let (mut secret, mut sender) = ([0; 16], [0]);
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let parts = &mut [IoSliceMut::new(&mut secret), IoSliceMut::new(&mut sender)];
            net::recvmsg(
                self.socket.as_fd(),
                parts,
                &mut control,
                RecvFlags::CMSG_CLOEXEC,
            )?;
            if let Some(RecvAncillaryMessage::ScmRights(mut files)) = control.drain().next()
                && let Some(file) = files.next().filter(|_| secret == self.address.secret)
            {
                return Ok((sender[0], file));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use super::*;

    #[test]
    fn only_a_descriptor_that_comes_with_the_secret_is_taken() {
        let (sender, receiver) = (Mailbox::open().unwrap(), Mailbox::open().unwrap());
        let (mut reader, writer) = io::pipe().unwrap();
        let mut guessed = receiver.address;
        guessed.secret[0] ^= 1;
        sender.send(&guessed, 1, reader.as_fd()).unwrap();
        sender.send(&receiver.address, 2, writer.as_fd()).unwrap();

        let (rank, file) = receiver.receive().unwrap();
        std::fs::File::from(file).write_all(&[rank]).unwrap();
        let mut byte = [0];
        reader.read_exact(&mut byte).unwrap();
        assert_eq!(byte, [2]);
        assert_eq!(
            receiver.receive().unwrap_err().kind(),
            io::ErrorKind::WouldBlock
        );
    }
}
