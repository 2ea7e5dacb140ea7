//! Each operation of a group: its buffers are leased, and its arguments checked into a [`Call`].

use gpucomm_bootstrap::backend::Memory;
use gpucomm_buffer::{Buffer, BufferMut};

use super::Group;
use super::call::{Call, Kind};
use super::check::Args;
use crate::{Reduction, Result};

impl<'a> Group<'_, 'a> {
    /// Records [`Communicator::all_reduce`](crate::Communicator::all_reduce).
    ///
    /// # Errors
    ///
    /// Fails as that method does.
    #[inline]
    pub fn all_reduce<T>(
        &mut self,
        src: &'a impl Buffer<Element = T>,
        dst: &'a mut impl BufferMut<Element = T>,
        op: impl Reduction<T>,
    ) -> Result<()> {
        let args = Args::new(self.comm, "all_reduce")?;
        let (src, dst) = (self.read(args, src)?, self.write(args, dst)?);
        args.length("dst", dst.len(), src.len())?;
        let kind = Kind::AllReduce(args.combine(op, &src)?);
        self.push(args.pair(kind, src.len(), &src, &dst, Some(0))?, [src, dst])
    }

    /// Records [`Communicator::all_reduce_in_place`](crate::Communicator::all_reduce_in_place).
    ///
    /// # Errors
    ///
    /// Fails as that method does.
    #[inline]
    pub fn all_reduce_in_place<T>(
        &mut self,
        buffer: &'a mut impl BufferMut<Element = T>,
        op: impl Reduction<T>,
    ) -> Result<()> {
        self.all_reduce_as("all_reduce", None, buffer, op)
    }

    /// An all-reduce in place that the job knows as `name`, of `memory`.
    #[inline(always)]
    pub(crate) fn all_reduce_as<T>(
        &mut self,
        name: &'static str,
        memory: Option<&'a Memory>,
        buffer: &'a mut impl BufferMut<Element = T>,
        op: impl Reduction<T>,
    ) -> Result<()> {
        let args = Args::new(self.comm, name)?;
        let buffer = self.write(args, buffer)?;
        let call = args.single(Kind::AllReduce(args.combine(op, &buffer)?), &buffer);
        self.push(Call { memory, ..call }, [buffer])
    }

    /// Records [`Communicator::reduce`](crate::Communicator::reduce).
    ///
    /// # Errors
    ///
    /// Fails as that method does.
    pub fn reduce<T>(
        &mut self,
        src: &'a impl Buffer<Element = T>,
        dst: Option<&'a mut impl BufferMut<Element = T>>,
        op: impl Reduction<T>,
        root: usize,
    ) -> Result<()> {
        let args = Args::new(self.comm, "reduce")?;
        let (dst, src) = (args.at_root("dst", dst, root)?, self.read(args, src)?);
        let kind = Kind::Reduce(args.combine(op, &src)?, root);
        let Some(dst) = dst else {
            let call = Call {
                dst: 0,
                ..args.single(kind, &src)
            };
            return self.push(call, [src]);
        };
        let dst = self.write(args, dst)?;
        args.length("dst", dst.len(), src.len())?;
        self.push(args.pair(kind, src.len(), &src, &dst, Some(0))?, [src, dst])
    }

    /// Records [`Communicator::reduce_in_place`](crate::Communicator::reduce_in_place).
    ///
    /// # Errors
    ///
    /// Fails as that method does.
    pub fn reduce_in_place<T>(
        &mut self,
        buffer: &'a mut impl BufferMut<Element = T>,
        op: impl Reduction<T>,
        root: usize,
    ) -> Result<()> {
        let args = Args::new(self.comm, "reduce")?;
        let (root, buffer) = (args.rank(root)?, self.write(args, buffer)?);
        self.push(
            args.single(Kind::Reduce(args.combine(op, &buffer)?, root), &buffer),
            [buffer],
        )
    }

    /// Records [`Communicator::reduce_scatter`](crate::Communicator::reduce_scatter).
    ///
    /// # Errors
    ///
    /// Fails as that method does.
    pub fn reduce_scatter<T>(
        &mut self,
        src: &'a impl Buffer<Element = T>,
        dst: &'a mut impl BufferMut<Element = T>,
        op: impl Reduction<T>,
    ) -> Result<()> {
        let args = Args::new(self.comm, "reduce_scatter")?;
        let (src, dst) = (self.read(args, src)?, self.write(args, dst)?);
        args.length("src", src.len(), args.for_all(dst.len()))?;
        let (kind, own) = (
            Kind::ReduceScatter(args.combine(op, &src)?),
            args.own_part(&dst),
        );
        self.push(
            args.pair(kind, dst.len(), &src, &dst, Some(own))?,
            [src, dst],
        )
    }

    /// Records
    /// [`Communicator::reduce_scatter_in_place`](crate::Communicator::reduce_scatter_in_place).
    ///
    /// # Errors
    ///
    /// Fails as that method does.
    pub fn reduce_scatter_in_place<T>(
        &mut self,
        buffer: &'a mut impl BufferMut<Element = T>,
        op: impl Reduction<T>,
    ) -> Result<()> {
        let args = Args::new(self.comm, "reduce_scatter")?;
        let buffer = self.write(args, buffer)?;
        let (count, dst) = args.divide(&buffer)?;
        let kind = Kind::ReduceScatter(args.combine(op, &buffer)?);
        let call = Call {
            count,
            dst,
            ..args.single(kind, &buffer)
        };
        self.push(call, [buffer])
    }

    /// Records [`Communicator::broadcast`](crate::Communicator::broadcast).
    ///
    /// # Errors
    ///
    /// Fails as that method does.
    pub fn broadcast<T>(
        &mut self,
        src: Option<&'a impl Buffer<Element = T>>,
        dst: &'a mut impl BufferMut<Element = T>,
        root: usize,
    ) -> Result<()> {
        let args = Args::new(self.comm, "broadcast")?;
        let Some(src) = args.at_root("src", src, root)? else {
            return self.broadcast_in_place(dst, root);
        };
        let (src, dst) = (self.read(args, src)?, self.write(args, dst)?);
        args.length("dst", dst.len(), src.len())?;
        self.push(
            args.pair(Kind::Broadcast(root), src.len(), &src, &dst, Some(0))?,
            [src, dst],
        )
    }

    /// Records [`Communicator::broadcast_in_place`](crate::Communicator::broadcast_in_place).
    ///
    /// # Errors
    ///
    /// Fails as that method does.
    pub fn broadcast_in_place(
        &mut self,
        buffer: &'a mut impl BufferMut,
        root: usize,
    ) -> Result<()> {
        let args = Args::new(self.comm, "broadcast")?;
        let (root, buffer) = (args.rank(root)?, self.write(args, buffer)?);
        self.push(args.single(Kind::Broadcast(root), &buffer), [buffer])
    }

    /// Records [`Communicator::all_gather`](crate::Communicator::all_gather).
    ///
    /// # Errors
    ///
    /// Fails as that method does.
    pub fn all_gather<T>(
        &mut self,
        src: &'a impl Buffer<Element = T>,
        dst: &'a mut impl BufferMut<Element = T>,
    ) -> Result<()> {
        let args = Args::new(self.comm, "all_gather")?;
        let (src, dst) = (self.read(args, src)?, self.write(args, dst)?);
        args.length("dst", dst.len(), args.for_all(src.len()))?;
        let own = args.own_part(&src);
        self.push(
            args.pair(Kind::AllGather, src.len(), &src, &dst, Some(own))?,
            [src, dst],
        )
    }

    /// Records [`Communicator::all_gather_in_place`](crate::Communicator::all_gather_in_place).
    ///
    /// # Errors
    ///
    /// Fails as that method does.
    pub fn all_gather_in_place(&mut self, buffer: &'a mut impl BufferMut) -> Result<()> {
        let args = Args::new(self.comm, "all_gather")?;
        let buffer = self.write(args, buffer)?;
        let (count, src) = args.divide(&buffer)?;
        let call = Call {
            count,
            src,
            ..args.single(Kind::AllGather, &buffer)
        };
        self.push(call, [buffer])
    }

    /// Records [`Communicator::all_gather_uneven`](crate::Communicator::all_gather_uneven).
    ///
    /// # Errors
    ///
    /// Fails as that method does.
    pub fn all_gather_uneven<T>(
        &mut self,
        src: &'a impl Buffer<Element = T>,
        dst: &'a mut impl BufferMut<Element = T>,
        counts: &'a [usize],
    ) -> Result<()> {
        let args = Args::new(self.comm, "all_gather_uneven")?;
        let (src, dst) = (self.read(args, src)?, self.write(args, dst)?);
        args.length("dst", dst.len(), args.total("counts", counts)?)?;
        args.length("src", src.len(), counts[args.comm.rank()])?;
        self.push(
            args.pair(Kind::AllGatherUneven(counts), dst.len(), &src, &dst, None)?,
            [src, dst],
        )
    }

    /// Records [`Communicator::all_to_all`](crate::Communicator::all_to_all).
    ///
    /// # Errors
    ///
    /// Fails as that method does.
    pub fn all_to_all<T>(
        &mut self,
        src: &'a impl Buffer<Element = T>,
        dst: &'a mut impl BufferMut<Element = T>,
    ) -> Result<()> {
        let args = Args::new(self.comm, "all_to_all")?;
        let (src, dst) = (self.read(args, src)?, self.write(args, dst)?);
        args.length("dst", dst.len(), src.len())?;
        self.push(
            args.pair(Kind::AllToAll, args.divide(&src)?.0, &src, &dst, None)?,
            [src, dst],
        )
    }

    /// Records [`Communicator::all_to_all_uneven`](crate::Communicator::all_to_all_uneven).
    ///
    /// # Errors
    ///
    /// Fails as that method does.
    pub fn all_to_all_uneven<T>(
        &mut self,
        src: &'a impl Buffer<Element = T>,
        send_counts: &'a [usize],
        dst: &'a mut impl BufferMut<Element = T>,
        recv_counts: &'a [usize],
    ) -> Result<()> {
        let args = Args::new(self.comm, "all_to_all_uneven")?;
        let (src, dst) = (self.read(args, src)?, self.write(args, dst)?);
        args.length("src", src.len(), args.total("send_counts", send_counts)?)?;
        args.length("dst", dst.len(), args.total("recv_counts", recv_counts)?)?;
        let rank = args.comm.rank();
        args.length(
            "the part received from this rank",
            recv_counts[rank],
            send_counts[rank],
        )?;
        let kind = Kind::AllToAllUneven {
            send: send_counts,
            recv: recv_counts,
        };
        self.push(args.pair(kind, 0, &src, &dst, None)?, [src, dst])
    }

    /// Records [`Communicator::gather`](crate::Communicator::gather).
    ///
    /// # Errors
    ///
    /// Fails as that method does.
    pub fn gather<T>(
        &mut self,
        src: &'a impl Buffer<Element = T>,
        dst: Option<&'a mut impl BufferMut<Element = T>>,
        root: usize,
    ) -> Result<()> {
        let (args, kind) = (Args::new(self.comm, "gather")?, Kind::Gather(root));
        let (dst, src) = (args.at_root("dst", dst, root)?, self.read(args, src)?);
        let Some(dst) = dst else {
            let call = Call {
                dst: 0,
                ..args.single(kind, &src)
            };
            return self.push(call, [src]);
        };
        let (dst, own) = (self.write(args, dst)?, args.own_part(&src));
        args.length("dst", dst.len(), args.for_all(src.len()))?;
        self.push(
            args.pair(kind, src.len(), &src, &dst, Some(own))?,
            [src, dst],
        )
    }

    /// Records [`Communicator::scatter`](crate::Communicator::scatter).
    ///
    /// # Errors
    ///
    /// Fails as that method does.
    pub fn scatter<T>(
        &mut self,
        src: Option<&'a impl Buffer<Element = T>>,
        dst: &'a mut impl BufferMut<Element = T>,
        root: usize,
    ) -> Result<()> {
        let (args, kind) = (Args::new(self.comm, "scatter")?, Kind::Scatter(root));
        let (src, dst) = (args.at_root("src", src, root)?, self.write(args, dst)?);
        let Some(src) = src else {
            let call = Call {
                src: 0,
                ..args.single(kind, &dst)
            };
            return self.push(call, [dst]);
        };
        let (src, own) = (self.read(args, src)?, args.own_part(&dst));
        args.length("src", src.len(), args.for_all(dst.len()))?;
        self.push(
            args.pair(kind, dst.len(), &src, &dst, Some(own))?,
            [src, dst],
        )
    }

    /// Records [`Communicator::send`](crate::Communicator::send).
    ///
    /// # Errors
    ///
    /// Fails as that method does, except that `peer` may be this rank.
    pub fn send(&mut self, src: &'a impl Buffer, peer: usize) -> Result<()> {
        let args = Args::new(self.comm, "send")?;
        let (peer, src) = (args.rank(peer)?, self.read(args, src)?);
        self.push(args.single(Kind::Send(peer), &src), [src])
    }

    /// Records [`Communicator::recv`](crate::Communicator::recv).
    ///
    /// # Errors
    ///
    /// Fails as that method does, except that `peer` may be this rank.
    pub fn recv(&mut self, dst: &'a mut impl BufferMut, peer: usize) -> Result<()> {
        let args = Args::new(self.comm, "recv")?;
        let (peer, dst) = (args.rank(peer)?, self.write(args, dst)?);
        self.push(args.single(Kind::Recv(peer), &dst), [dst])
    }
}
