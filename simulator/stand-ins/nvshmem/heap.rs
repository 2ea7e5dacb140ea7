//! Symmetric memory. Each PE's share of an allocation is a file that all PEs map.

use std::ffi::c_int;
use std::fs::{self, File};

use super::{INVALID_VALUE, World, fatal, team, world};
use crate::ffi::{self, Failure, Result, Status, ensure, lock, new_handle};
use crate::memory::{self, ALIGNMENT, Address, Kind};
use crate::os::Pages;
use crate::{fault, mail, task};

pub struct Block {
    /// The same on every PE.
    name: i64,
    len: usize,
    /// Where this process sees each PE's share; 0 where the PE got none.
    shares: Vec<Address>,
}

impl Drop for Block {
    fn drop(&mut self) {
        for &share in self.shares.iter().filter(|&&share| share != 0) {
            memory::free(share).expect("only the block frees its shares");
        }
    }
}

impl World {
    /// Calls `visit` with the block that holds the range, and the range's offset.
    fn with_block<T>(
        &self,
        address: Address,
        len: usize,
        visit: impl FnOnce(&Block, usize) -> T,
    ) -> Result<T> {
        memory::find(address, len)?;
        let heap = lock(&self.heap);
        let found = heap
            .range(..=address)
            .next_back()
            .filter(|(start, block)| address - **start <= block.len);
        let (start, block) = found.ok_or_else(|| {
            Failure::new(
                INVALID_VALUE,
                format!("{address:#x} is not symmetric memory"),
            )
        })?;
        Ok(visit(block, address - start))
    }

    /// Names a symmetric range in the same way on every PE.
    pub fn describe(&self, address: Address, len: usize) -> Result<String> {
        self.with_block(address, len, |block, offset| {
            format!("block {:#x} + {offset}", block.name)
        })
    }

    /// Where this process sees `pe`'s copy of a symmetric range.
    pub fn on_pe(&self, address: Address, len: usize, pe: c_int) -> Result<Address> {
        let size = self.all.host.size;
        ensure!(
            (pe as usize) < size,
            INVALID_VALUE,
            "PE {pe} is not among the {size} PEs"
        );
        let there = self.with_block(address, len, |block, offset| {
            block.shares[pe as usize] + offset
        })?;
        memory::check(there, len).map(|()| there)
    }

    /// Checks the local side of a transfer. A network reaches only memory that it was told about.
    pub fn check_local(&self, address: Address, len: usize, pe: c_int) -> Result {
        memory::check(address, len)?;
        let registered = lock(&self.registered)
            .range(..=address)
            .next_back()
            .is_some_and(|(start, size)| address + len <= start + size);
        ensure!(
            !self.is_remote(pe as usize) || registered || self.describe(address, len).is_ok(),
            INVALID_VALUE,
            "a transfer to another machine needs symmetric or registered local memory"
        );
        Ok(())
    }

    /// Like the real call, this accepts a different `len` on each PE.
    fn allocate(&self, len: usize, alignment: usize) -> Result<Address> {
        let (all, device) = (&self.all.host, self.context.device);
        let mine = new_handle() as i64;
        let path = |pe: usize, name: i64| all.topic.and(("heap", pe, name)).path();
        let map = |kind, pe, name, len: usize| {
            let open = || {
                let own = kind != Kind::Peer;
                let file = File::options()
                    .read(true)
                    .write(true)
                    .create_new(own)
                    .open(path(pe, name))?;
                file.set_len(len as u64)?;
                Pages::shared(&file, len)
            };
            match len {
                0 => Ok(0),
                _ => memory::adopt(kind, device, len, alignment, || {
                    open().map_err(mail::failed)
                }),
            }
        };

        ensure!(
            len <= memory::available(device),
            INVALID_VALUE,
            "{len} bytes are more than the GPU has free"
        );
        let address = map(Kind::Heap, all.rank, mine, len)?;
        let offers = task::block_on(all.compare("an allocation", [mine, len as i64]))?;
        let shares = offers.iter().enumerate().map(|(pe, &[name, len])| {
            if pe == all.rank {
                Ok(address)
            } else {
                map(Kind::Peer, pe, name, len as usize)
            }
        });
        let block = Block {
            name: offers[0][0],
            len,
            shares: shares.collect::<Result<_>>()?,
        };
        self.barrier("an allocation")?;
        if len > 0 {
            fs::remove_file(path(all.rank, mine)).map_err(mail::failed)?;
            lock(&self.heap).insert(address, block);
        }
        Ok(address)
    }
}

/// With an injected status the PE gets null, but still meets the others.
fn allocate(name: &'static str, len: usize, alignment: usize) -> Address {
    let refused = fault::inject(name)
        .inspect_err(|failure| failure.report(name))
        .is_err();
    fatal("NVSHMEM's allocator", |world| {
        ensure!(
            alignment.is_power_of_two(),
            INVALID_VALUE,
            "the alignment {alignment} is no power of two"
        );
        match len {
            0 => Ok(0),
            _ => world.allocate(if refused { 0 } else { len }, alignment.max(ALIGNMENT)),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvshmem_malloc(len: usize) -> Address {
    allocate("nvshmem_malloc", len, ALIGNMENT)
}

#[unsafe(no_mangle)]
extern "C" fn nvshmem_align(alignment: usize, len: usize) -> Address {
    allocate("nvshmem_align", len, alignment)
}

/// Meets the other PEs, but waits for no stream.
#[unsafe(no_mangle)]
extern "C" fn nvshmem_free(address: Address) {
    fatal("nvshmem_free", |world| {
        if address != 0 {
            world.barrier(&format!("nvshmem_free of {}", world.describe(address, 0)?))?;
            ensure!(
                lock(&world.heap).remove(&address).is_some(),
                INVALID_VALUE,
                "{address:#x} is not the start of its allocation"
            );
        }
        Ok(())
    });
}

#[unsafe(no_mangle)]
extern "C" fn nvshmem_ptr(address: Address, pe: c_int) -> Address {
    fatal("nvshmem_ptr", |world| {
        Ok(world
            .on_pe(address, 0, pe)
            .ok()
            .filter(|_| !world.is_remote(pe as usize))
            .unwrap_or(0))
    })
}

/// Only kernels can use a multicast address, so it points to nothing here.
extern "C" fn mc_ptr(team: team::Id, address: Address) -> Address {
    fatal("nvshmemx_mc_ptr", |world| {
        let has_multicast = world.has_multicast(team)?;
        Ok(if has_multicast { address | 1 << 62 } else { 0 })
    })
}
super::export_since!((3, 1), "nvshmemx_mc_ptr", mc_ptr);

#[unsafe(no_mangle)]
extern "C" fn nvshmemx_buffer_register(address: Address, len: usize) -> Status {
    ffi::enter("nvshmemx_buffer_register", || {
        let world = world()?;
        ensure!(len > 0, INVALID_VALUE, "the buffer is empty");
        let found =
            memory::find(address, len).map_err(|failure| failure.with_status(INVALID_VALUE))?;
        ensure!(
            found.kind != Kind::Managed,
            INVALID_VALUE,
            "managed memory cannot be registered"
        );
        ensure!(
            found.kind != Kind::Pool || !(0..world.all.host.size).any(|pe| world.is_remote(pe)),
            INVALID_VALUE,
            "a pool's memory cannot be registered for RDMA"
        );
        ensure!(
            world.describe(address, len).is_err(),
            INVALID_VALUE,
            "the buffer is symmetric already"
        );
        let mut registered = lock(&world.registered);
        let overlaps = registered
            .range(..address + len)
            .next_back()
            .is_some_and(|(start, size)| address < start + size);
        ensure!(
            !overlaps,
            INVALID_VALUE,
            "the buffer overlaps one that is registered"
        );
        registered.insert(address, len);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn nvshmemx_buffer_unregister(address: Address) -> Status {
    ffi::enter("nvshmemx_buffer_unregister", || {
        let len = lock(&world()?.registered).remove(&address);
        let len = len.ok_or(Failure::new(INVALID_VALUE, "the buffer is not registered"))?;
        ensure!(
            memory::check(address, len).is_ok(),
            INVALID_VALUE,
            "the memory was freed while it was registered"
        );
        Ok(())
    })
}
