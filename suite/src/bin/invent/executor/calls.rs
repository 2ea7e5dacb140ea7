//! A program's operations, as calls of NCCL and NVSHMEM.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUstreamCaptureStatus;
use nccl::{BufferMut, Communicator, Group, Sum};
use nvshmem::Team;
use parking_lot::MutexGuard;

use super::Rank;
use super::buffers::{Access, Buffer, Slot};
use crate::program::{Call, Op, Place};

#[derive(Clone)]
pub enum Handle {
    Nccl(Communicator),
    Team(Team),
}

/// A call that this rank takes part in, with its buffers locked.
pub struct Bound<'a> {
    op: Op,
    place: Place,
    /// Absent if the call is in place.
    from: Option<MutexGuard<'a, Slot>>,
    to: MutexGuard<'a, Slot>,
}

/// Makes a call that a communicator and a group both have, or else evaluates `$other`.
macro_rules! issue {
    ($target:expr, $op:expr, $place:expr, $from:expr, $to:expr, $other:expr) => {
        match ($op, $from) {
            (Op::AllReduce, Some(from)) => $target.all_reduce(from, $to, Sum),
            (Op::AllReduce, None) => $target.all_reduce_in_place($to, Sum),
            (Op::Reduce(root), None) => $target.reduce_in_place($to, Sum, $place.root(root)),
            (Op::Broadcast(root), from @ Some(_)) => {
                $target.broadcast(from, $to, $place.root(root))
            }
            (Op::Broadcast(root), None) => $target.broadcast_in_place($to, $place.root(root)),
            (Op::AllGather, None) => $target.all_gather_in_place($to),
            (Op::ReduceScatter, None) => $target.reduce_scatter_in_place($to, Sum),
            (Op::AllToAll, Some(from)) => $target.all_to_all(from, $to),
            (Op::Send(sender, distance), Some(from)) if $place.root(sender) == $place.index => {
                $target.send(from, $place.ahead(distance))
            }
            (Op::Send(sender, _), _) if $op.writes($place) => {
                $target.recv($to, $place.root(sender))
            }
            (Op::Send(..), _) => Ok(()),
            _ => $other,
        }
    };
}

/// What [`Bound`] gives a call: the operation, this rank's place, the source and the destination.
pub type Operands<'a, B = Buffer> = (Op, Place, Option<&'a B>, &'a mut B);

impl Bound<'_> {
    pub fn operands(&mut self) -> Result<Operands<'_>> {
        let from = self.from.as_mut().map(|it| it.buffer()).transpose()?;
        Ok((self.op, self.place, from.map(|it| &*it), self.to.buffer()?))
    }
}

/// The calls of one group that this rank takes part in.
pub struct Grouped<'a>(Vec<(Communicator, Bound<'a>)>);

impl Grouped<'_> {
    /// Gives the closure that records the calls.
    pub fn recorder<'a>(
        &'a mut self,
    ) -> Result<impl FnOnce(&mut Group<'_, 'a>) -> nccl::Result<()>> {
        let calls = self
            .0
            .iter_mut()
            .map(|(comm, bound)| Ok((&*comm, bound.operands()?)));
        let calls: Vec<_> = calls.collect::<Result<_>>()?;
        Ok(move |group: &mut Group<'_, 'a>| {
            calls
                .into_iter()
                .try_for_each(|(comm, operands)| record(&mut group.on(comm), operands))
        })
    }
}

fn record<'a>(
    group: &mut Group<'_, 'a>,
    (op, place, from, to): Operands<'a, impl BufferMut<Element = u32>>,
) -> nccl::Result<()> {
    if let (Op::Shift(distance), Some(from)) = (op, from) {
        group.send(from, place.ahead(distance))?;
        return group.recv(to, place.behind(distance));
    }
    issue!(
        group,
        op,
        place,
        from,
        to,
        panic!("NCCL has no such {op:?}")
    )
}

pub fn call_nccl(
    comm: &Communicator,
    (op, place, from, to): Operands<'_, impl BufferMut<Element = u32>>,
) -> nccl::Result<()> {
    match op {
        Op::Barrier => comm.barrier(),
        Op::Pipeline => {
            if place.index > 0 {
                comm.recv(to, place.index - 1)?;
            }
            match place.index + 1 {
                next if next < place.size => comm.send(to, next),
                _ => Ok(()),
            }
        }
        _ => issue!(
            comm,
            op,
            place,
            from,
            to,
            comm.group(|it| record(it, (op, place, from, to)))
        ),
    }
}

pub fn call_team(
    team: &Team,
    stream: &Arc<CudaStream>,
    (op, place, from, to): Operands<'_>,
) -> Result<()> {
    let Some(from) = from else {
        return Ok(team.barrier(stream)?);
    };
    let is_eager = stream.capture_status()? == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    match op {
        Op::AllReduce => team.reduce(
            &from.symmetric()?,
            &mut to.symmetric()?,
            nvshmem::Sum,
            stream,
        )?,
        Op::Broadcast(root) => team.broadcast(
            &from.symmetric()?,
            &mut to.symmetric()?,
            place.root(root),
            stream,
        )?,
        Op::AllToAll => team.all_to_all(&from.symmetric()?, &mut to.symmetric()?, stream)?,
        // The barriers keep the transfer apart from the peer's own uses of its buffer, and a lease
        // orders them against its uses on other streams.
        Op::Shift(distance) => {
            let mut written_by_peer = to.symmetric()?;
            let _lease = is_eager
                .then(|| written_by_peer.lease_mut(stream))
                .transpose()?;
            team.barrier(stream)?;
            to.symmetric()?
                .put(from, team.members()[place.ahead(distance)], stream)?;
            team.barrier(stream)?;
        }
        Op::Get(distance) => {
            let _lease = is_eager
                .then(|| nccl::Buffer::lease(from, stream))
                .transpose()?;
            team.barrier(stream)?;
            from.symmetric()?
                .get(to, team.members()[place.behind(distance)], stream)?;
            team.barrier(stream)?;
        }
        _ => bail!("a team has no {op:?}"),
    }
    Ok(())
}

impl Rank<'_> {
    pub fn place(&self, call: &Call) -> Option<Place> {
        self.program.comms[call.comm].place(self.log.rank)
    }

    /// This rank's handle on `stream`, if it is a member.
    pub fn handle(&self, comm: usize, stream: usize) -> Result<Option<Handle>> {
        let handle = self.comms[comm].lock().clone();
        Ok(match handle {
            Some(Handle::Nccl(comm)) => {
                Some(Handle::Nccl(comm.with_stream(&self.streams[stream])?))
            }
            other => other,
        })
    }

    pub fn communicator(&self, comm: usize, stream: usize) -> Result<Option<Communicator>> {
        match self.handle(comm, stream)? {
            Some(Handle::Nccl(comm)) => Ok(Some(comm)),
            Some(Handle::Team(_)) => bail!("this step needs one of NCCL's communicators"),
            None => Ok(None),
        }
    }

    /// Readies the call's stream to use its buffers.
    pub fn prepare(&self, call: &Call) -> Result<()> {
        let Some(place) = self.place(call).filter(|_| call.op != Op::Barrier) else {
            return Ok(());
        };
        let stream = &self.streams[call.stream];
        if call.op.writes(place) {
            self.buffers[call.to]
                .lock()
                .prepare(Access::Write, stream)?;
        }
        self.buffers[call.from].lock().prepare(Access::Read, stream)
    }

    pub fn bind(&self, call: &Call) -> Result<Bound<'_>> {
        Ok(Bound {
            op: call.op,
            place: self.place(call).context("this rank is no member")?,
            from: (call.from != call.to).then(|| self.buffers[call.from].lock()),
            to: self.buffers[call.to].lock(),
        })
    }

    pub fn call(&self, call: &Call) -> Result<()> {
        match self.handle(call.comm, call.stream)? {
            Some(Handle::Nccl(comm)) => Ok(call_nccl(&comm, self.bind(call)?.operands()?)?),
            Some(Handle::Team(team)) => call_team(
                &team,
                &self.streams[call.stream],
                self.bind(call)?.operands()?,
            ),
            None => Ok(()),
        }
    }

    pub fn bind_group(&self, calls: &[Call]) -> Result<Grouped<'_>> {
        let mut ours = Vec::new();
        for call in calls {
            if let Some(comm) = self.communicator(call.comm, call.stream)? {
                ours.push((comm, self.bind(call)?));
            }
        }
        Ok(Grouped(ours))
    }

    /// The communicator of the first of `calls` that this rank takes part in.
    pub fn first_communicator(&self, calls: &[Call]) -> Result<Option<Communicator>> {
        let first = calls.iter().find(|call| self.place(call).is_some());
        first.map_or(Ok(None), |call| self.communicator(call.comm, call.stream))
    }
}
