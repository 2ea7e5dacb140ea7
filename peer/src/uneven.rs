//! An uneven all-to-all whose counts are on the device.

use std::ops::Range;

use cudarc::driver::LaunchConfig;
use gpucomm_bootstrap::backend::{Memory, Operation};
use gpucomm_buffer::stream::refuse_capture;
use nccl::{Buffer, BufferMut, Element, Error, RawBuffer, Result, Shared};

use crate::board::Problem;
use crate::engine::Engine;
use crate::kernels::{THREADS, Uneven};
use crate::{Peer, agree};

/// The rows of a source and of a destination, and the bytes of each.
type Sizes = [u64; 3];

impl Peer {
    /// Sends rows of `width` elements to each rank, as a mixture of experts sends its tokens. Collective
    /// and stream-ordered: the counts never come to the host.
    ///
    /// `src` begins with `send_counts[0]` rows for rank 0, then has those for rank 1, and so on. `dst`
    /// gets the rows from all ranks in the same way, and `recv_counts` their numbers. Both buffers may
    /// have more rows, which are left alone.
    ///
    /// Where the calls go to NCCL, this one waits on the host, and so cannot be captured.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Usage`] unless `src` and `dst` are whole rows and apart, and each list has a count
    /// for each rank. If a rank is sent more rows than it has room for, or sends more than it has, nothing
    /// is written out of bounds and the communicator fails. That error may come from a later call or wait.
    /// See also the [common errors](nccl::Communicator#common-errors).
    pub fn dispatch<T: Element>(
        &self,
        src: &impl Buffer<Element = T>,
        send_counts: &impl Buffer<Element = u32>,
        dst: &mut impl BufferMut<Element = T>,
        recv_counts: &mut impl BufferMut<Element = u32>,
        width: usize,
    ) -> Result<()> {
        self.check_counts("dispatch", recv_counts)?;
        self.uneven(
            "dispatch",
            (src, send_counts),
            dst,
            Some(recv_counts),
            width,
        )
    }

    /// Sends the rows of a [`dispatch`](Self::dispatch) back, given its `recv_counts`. Each rank gets its own
    /// in the order in which it sent them.
    ///
    /// # Errors
    ///
    /// As for `dispatch`.
    pub fn combine<T: Element>(
        &self,
        src: &impl Buffer<Element = T>,
        recv_counts: &impl Buffer<Element = u32>,
        dst: &mut impl BufferMut<Element = T>,
        width: usize,
    ) -> Result<()> {
        self.uneven(
            "combine",
            (src, recv_counts),
            dst,
            None::<&mut Shared<u32>>,
            width,
        )
    }

    fn uneven<T: Element>(
        &self,
        name: &'static str,
        (src, counts): (&impl Buffer<Element = T>, &impl Buffer<Element = u32>),
        dst: &mut impl BufferMut<Element = T>,
        arrived: Option<&mut impl BufferMut<Element = u32>>,
        width: usize,
    ) -> Result<()> {
        self.check_counts(name, counts)?;
        let lens = [src.element_count(), dst.element_count()];
        if width == 0 || lens.iter().any(|len| !len.is_multiple_of(width)) {
            let problem = format!(
                "buffers of {lens:?} elements are not whole rows of {width}; give their width"
            );
            return Err(Error::usage(name, problem));
        }
        self.check()?;
        let written = [
            self.extent(dst),
            arrived.as_deref().and_then(|it| self.extent(it)),
        ];
        let others = [self.extent(src), self.extent(counts), written[1].clone()];
        let overlaps = |a: &Range<u64>, b: &Range<u64>| a.start.max(b.start) < a.end.min(b.end);
        let clashes = |nth: usize| {
            let mut others = others[..others.len() - nth].iter().flatten();
            written[nth]
                .as_ref()
                .is_some_and(|own| others.any(|other| overlaps(own, other)))
        };
        if clashes(0) || clashes(1) {
            return Err(Error::usage(
                name,
                "an output overlaps another argument; use separate buffers",
            ));
        }
        let row_bytes = width.saturating_mul(size_of::<T>());
        let sizes = [lens[0] / width, lens[1] / width, row_bytes].map(|it| it as u64);
        let operation = Operation {
            count: width,
            dtype: T::TYPE.name(),
            memory: Memory::Route(self.engine().map_or(0, |engine| engine.id)),
            ..Operation::named(name)
        };
        match self.engine() {
            Some(engine) => {
                self.on_device((engine, &operation), (src, counts), dst, arrived, sizes)
            }
            None => self.through_host(name, (src, counts), dst, arrived, sizes),
        }
    }

    fn on_device(
        &self,
        (engine, operation): (&Engine, &Operation),
        (src, counts): (&impl Buffer, &impl Buffer),
        dst: &mut impl BufferMut,
        arrived: Option<&mut impl BufferMut>,
        [src_rows, dst_rows, row_bytes]: Sizes,
    ) -> Result<()> {
        let uneven = Uneven {
            src_rows,
            dst_rows,
            row_bytes,
            stage: engine.layout.stage,
            half: engine.layout.half,
            slot: engine.layout.slot(),
        };
        let launch = engine.kernels.uneven.launch_builder(self.stream());
        let launch = launch
            .structure(&engine.team)
            .structure(&uneven)
            .compared_as(operation);
        let launch = launch.buffer(src).buffer(counts).buffer_mut(dst);
        let launch = match arrived {
            Some(arrived) => launch.buffer_mut(arrived),
            None => launch.value(&0u64),
        };
        let config = LaunchConfig {
            grid_dim: (engine.uneven_blocks, 1, 1),
            block_dim: (THREADS, 1, 1),
            shared_mem_bytes: 0,
        };
        // SAFETY: the arguments are those of the kernel, which holds the counts against these sizes. The
        // handle has the engine, so the communicator orders this among its kernels, and keeps it.
        unsafe { launch.launch_collective(self, config) }
    }

    fn through_host<T: Element>(
        &self,
        name: &'static str,
        (src, counts): (&impl Buffer<Element = T>, &impl Buffer<Element = u32>),
        dst: &mut impl BufferMut<Element = T>,
        arrived: Option<&mut impl BufferMut<Element = u32>>,
        sizes: Sizes,
    ) -> Result<()> {
        let (stream, size) = (self.stream(), self.size());
        // It refuses a stream that is being captured.
        self.synchronize()?;
        let mut matrix = stream.alloc_zeros::<u32>(size * size)?;
        self.all_gather(counts, &mut matrix)?;
        let all = agree::gather(self, &(sizes, format!("{name} of {}", T::TYPE)))?;
        if let Some(rank) = all.iter().position(|theirs| theirs.1 != all[0].1) {
            let problem = format!(
                "rank 0 called {}, and rank {rank} {}",
                all[0].1, all[rank].1
            );
            return Err(self.fail(Error::usage(name, problem)));
        }
        let all = Vec::from_iter(all.into_iter().map(|theirs| theirs.0));
        let matrix = stream.clone_dtoh(&matrix)?;
        let sent = |rank: usize| {
            matrix[rank * size..][..size]
                .iter()
                .map(|&it| u64::from(it))
        };
        let received = |rank: usize| matrix[rank..].iter().step_by(size).map(|&it| u64::from(it));
        for (rank, &[src_rows, dst_rows, row_bytes]) in all.iter().enumerate() {
            let (problem, found, allowed) = match (sent(rank).sum(), received(rank).sum()) {
                _ if row_bytes != all[0][2] => (Problem::OtherWidth, all[0][2], row_bytes),
                (rows, _) if rows > src_rows => (Problem::ShortSource, rows, src_rows),
                (_, rows) if rows > dst_rows => (Problem::NoRoom, rows, dst_rows),
                _ => continue,
            };
            let problem = problem.describe(&format!("rank {rank}"), found, allowed);
            return Err(self.fail(Error::usage(name, problem)));
        }

        let elements = |rows: u64| (rows * sizes[2]) as usize / size_of::<T>();
        let send = Vec::from_iter(sent(self.rank()).map(elements));
        let recv = Vec::from_iter(received(self.rank()).map(elements));
        let (src, dst) = (src.lease(stream)?, dst.lease_mut(stream)?);
        // SAFETY: both lengths were checked above, and the leases keep the memory.
        let (from, mut to) = unsafe {
            let from = RawBuffer::<T>::new(src.ptr(), send.iter().sum());
            (from, RawBuffer::<T>::new(dst.ptr(), recv.iter().sum()))
        };
        self.all_to_all_uneven(&from, &send, &mut to, &recv)?;
        let Some(arrived) = arrived else {
            return Ok(());
        };
        let own = stream.clone_htod(&Vec::from_iter(received(self.rank()).map(|it| it as u32)))?;
        let (from, to) = (own.lease(stream)?, arrived.lease_mut(stream)?);
        // SAFETY: both hold a count for each rank, and are leased to the stream.
        Ok(unsafe {
            cudarc::driver::result::memcpy_dtod_async(
                to.ptr(),
                from.ptr(),
                from.num_bytes(),
                stream.cu_stream(),
            )
        }?)
    }

    /// The addresses of a buffer. During a capture they are known only if it has a reference count.
    fn extent(&self, buffer: &impl Buffer) -> Option<Range<u64>> {
        let (start, bytes) = match buffer.region() {
            Some(region) => (region.ptr(), region.num_bytes()),
            None => {
                // SAFETY: the handle keeps its stream alive.
                unsafe { refuse_capture(self.stream().cu_stream()) }.ok()?;
                let lease = buffer.lease(self.stream()).ok()?.tentative();
                (lease.ptr(), lease.num_bytes())
            }
        };
        Some(start..start + bytes as u64)
    }

    fn check_counts(&self, name: &'static str, counts: &impl Buffer) -> Result<()> {
        let (len, size) = (counts.element_count(), self.size());
        let problem = || format!("there are {len} counts; give one for each of the {size} ranks");
        (len == size)
            .then_some(())
            .ok_or_else(|| Error::usage(name, problem()))
    }
}
