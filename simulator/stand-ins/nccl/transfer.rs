//! Send and receive.
//!
//! A send ends only when its receive has run. NCCL promises no more, although its buffers let small
//! messages through.

use std::ffi::c_int;
use std::sync::Arc;

use super::communicator::Communicator;
use super::group::{self, Role};
use super::link::Link;
use super::{call, reduction};
use crate::cuda::status::LAUNCH_FAILED;
use crate::cuda::stream::Handle;
use crate::ffi::{Result, Status, ensure};
use crate::memory::{self, Address};
use crate::task::Task;
use crate::{doorbell, mail};

#[derive(Clone)]
struct Transfer {
    communicator: Arc<Communicator>,
    peer: usize,
    address: Address,
    len: usize,
    /// What both sides must agree on.
    label: String,
}

impl Transfer {
    fn new(
        address: Address,
        count: usize,
        element: c_int,
        peer: c_int,
        handle: usize,
    ) -> Result<Self> {
        let (communicator, element) = (Communicator::active(handle)?, reduction::element(element)?);
        let (peer, len) = (
            communicator.check_rank(peer)?,
            count.saturating_mul(element.size()),
        );
        communicator.check_buffer(address, len)?;
        let label = format!("{count} {element:?}");
        Ok(Self {
            communicator,
            peer,
            address,
            len,
            label,
        })
    }

    async fn send(self) -> Result {
        let topic = self
            .communicator
            .next(("transfer", self.communicator.rank(), self.peer), "send");
        mail::post(
            [topic],
            &mail::seal(memory::read(self.address, self.len)?, &self.label),
        )?;
        mail::taken(topic).await;
        memory::check(self.address, self.len)
    }

    async fn receive(self) -> Result {
        let (rank, peer) = (self.communicator.rank(), self.peer);
        let topic = self.communicator.next(("transfer", peer, rank), "receive");
        let (data, sent) = mail::unseal(mail::take(topic).await?);
        doorbell::ring();
        ensure!(
            sent == self.label,
            LAUNCH_FAILED,
            "mismatched transfer: rank {peer} sent {sent}, rank {rank} expected {}",
            self.label
        );
        memory::write(self.address, &data)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclSend(
    source: Address,
    count: usize,
    element: c_int,
    peer: c_int,
    handle: usize,
    stream: Handle,
) -> Status {
    call("ncclSend", || {
        let transfer = Transfer::new(source, count, element, peer, handle)?;
        let (communicator, peer) = (transfer.communicator.clone(), transfer.peer);
        let task = Task::new("ncclSend", move || transfer.clone().send());
        group::launch(
            &communicator,
            stream,
            Role::Send { peer },
            vec![Link::To(peer)],
            task,
            None,
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclRecv(
    target: Address,
    count: usize,
    element: c_int,
    peer: c_int,
    handle: usize,
    stream: Handle,
) -> Status {
    call("ncclRecv", || {
        let transfer = Transfer::new(target, count, element, peer, handle)?;
        let (communicator, peer) = (transfer.communicator.clone(), transfer.peer);
        let task = Task::new("ncclRecv", move || transfer.clone().receive());
        group::launch(
            &communicator,
            stream,
            Role::Receive { peer },
            vec![Link::From(peer)],
            task,
            None,
        )
    })
}
