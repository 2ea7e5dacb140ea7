//! Simulated GPU memory.
//!
//! A device address is only a number: the CPU faults on it, and every simulated access is looked
//! up here. Addresses are never reused, so a stale one is always recognized.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use crate::cuda::status::{ILLEGAL_ADDRESS, INVALID_VALUE, OUT_OF_MEMORY};
use crate::ffi::{Failure, Result, ensure, lock};
use crate::leaks::Live;
use crate::os::Pages;
use crate::settings::SETTINGS;

pub type Address = usize;

/// What new and freed memory holds: NaN in every floating-point type.
const POISON: u8 = 0xff;
/// Beyond this, an allocation's pages are left untouched and cost nothing.
const MOST_POISONED: usize = 64 << 20;
/// Far below where Linux maps programs and libraries, and not aligned to a GPU page.
const FIRST_ADDRESS: Address = 0x100_0000_0200;
/// NVSHMEM's blocks have a range of their own, so that they lie at the same offsets on every PE.
const FIRST_HEAP_ADDRESS: Address = 0x2000_0000_0000;
/// No two allocations share a 64 KiB GPU page.
const GAP: usize = 128 << 10;
const FREES_REMEMBERED: usize = 4096;
pub const ALIGNMENT: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// From `cuMemAlloc`.
    Device,
    /// From `cuMemAllocAsync`.
    Pool,
    /// From `ncclMemAlloc`.
    Library,
    /// From NVSHMEM's heap.
    Heap,
    /// Another process's memory.
    Peer,
    Pinned,
    Managed,
}

pub struct Allocation {
    pub address: Address,
    pub len: usize,
    pub kind: Kind,
    pub device: usize,
    pub pages: Pages,
}

struct Entry {
    allocation: Arc<Allocation>,
    _reservation: Option<Reservation>,
    _live: Option<Live>,
}

struct Table {
    live: BTreeMap<Address, Entry>,
    freed: VecDeque<(Address, usize)>,
}

static TABLE: Mutex<Table> = Mutex::new(Table {
    live: BTreeMap::new(),
    freed: VecDeque::new(),
});
static USED: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

/// Bytes of a device's memory that count as used until this is dropped.
pub struct Reservation {
    device: usize,
    len: usize,
}

impl Reservation {
    pub fn new(device: usize, len: usize) -> Result<Self> {
        let mut used = lock(&USED);
        let used = used.entry(device).or_default();
        if len > SETTINGS.memory - *used {
            return Err(Failure::quiet(OUT_OF_MEMORY));
        }
        *used += len;
        Ok(Self { device, len })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        *lock(&USED).entry(self.device).or_default() -= self.len;
    }
}

pub fn available(device: usize) -> usize {
    SETTINGS.memory - lock(&USED).get(&device).unwrap_or(&0)
}

pub fn allocate(kind: Kind, device: usize, len: usize, alignment: usize) -> Result<Address> {
    adopt(kind, device, len, alignment, || {
        Pages::private(len).map_err(|_| Failure::quiet(OUT_OF_MEMORY))
    })
}

/// Gives an address to `len` bytes of pages, which are made only if the device has room.
pub fn adopt(
    kind: Kind,
    device: usize,
    len: usize,
    alignment: usize,
    pages: impl FnOnce() -> Result<Pages>,
) -> Result<Address> {
    static NEXT: AtomicUsize = AtomicUsize::new(FIRST_ADDRESS);
    static NEXT_IN_HEAP: AtomicUsize = AtomicUsize::new(FIRST_HEAP_ADDRESS);
    let next = if kind == Kind::Heap {
        &NEXT_IN_HEAP
    } else {
        &NEXT
    };
    let charge = match kind {
        Kind::Peer | Kind::Pinned => None,
        _ => Some(Reservation::new(device, len)?),
    };
    let pages = pages()?;
    if kind != Kind::Peer {
        pages.fill(MOST_POISONED, POISON);
    }
    let address = match kind {
        Kind::Pinned | Kind::Managed => pages.start() as Address,
        _ => next
            .fetch_add(len + alignment + GAP, Ordering::Relaxed)
            .next_multiple_of(alignment),
    };
    let entry = Entry {
        allocation: Arc::new(Allocation {
            address,
            len,
            kind,
            device,
            pages,
        }),
        _reservation: charge,
        _live: Some(Live::new("allocation")),
    };
    lock(&TABLE).live.insert(address, entry);
    Ok(address)
}

/// Pins memory of the program's for good, which is no leak.
pub fn pin(start: *mut u8, len: usize, device: usize) {
    let allocation = Allocation {
        address: start as Address,
        len,
        kind: Kind::Pinned,
        device,
        pages: Pages::borrowed(start, len),
    };
    let entry = Entry {
        allocation: Arc::new(allocation),
        _reservation: None,
        _live: None,
    };
    lock(&TABLE).live.insert(start as Address, entry);
}

/// Checks that `address` starts an allocation of one of `kinds`.
pub fn check_start(address: Address, kinds: &[Kind]) -> Result {
    let found = find(address, 0).map_err(|failure| failure.with_status(INVALID_VALUE))?;
    ensure!(
        found.address == address,
        INVALID_VALUE,
        "{address:#x} is not the start of its allocation"
    );
    ensure!(
        kinds.contains(&found.kind),
        INVALID_VALUE,
        "this call cannot free {:?} memory",
        found.kind
    );
    Ok(())
}

pub fn free(address: Address) -> Result {
    let mut table = lock(&TABLE);
    let Some(Entry { allocation, .. }) = table.live.remove(&address) else {
        return Err(Failure::new(
            INVALID_VALUE,
            format!("double free of {address:#x}"),
        ));
    };
    // The pages outlive this call only under a GDRCopy mapping, which then shows the poison.
    if Arc::strong_count(&allocation) > 1 && allocation.kind != Kind::Peer {
        allocation.pages.fill(MOST_POISONED, POISON);
    }
    if table.freed.len() == FREES_REMEMBERED {
        table.freed.pop_front();
    }
    table.freed.push_back((address, allocation.len));
    Ok(())
}

/// The allocation that `address` points into, or just past.
pub fn containing(address: Address) -> Option<Arc<Allocation>> {
    let table = lock(&TABLE);
    let found = &table.live.range(..=address).next_back()?.1.allocation;
    let offset = address - found.address;
    // The byte after host pages may be the start of the program's own memory.
    let host = matches!(found.kind, Kind::Pinned | Kind::Managed);
    (offset < found.len || offset == found.len && !host).then(|| found.clone())
}

/// The first allocation that has a byte in `range`.
pub fn first_within(range: Range<Address>) -> Option<Arc<Allocation>> {
    containing(range.start).or_else(|| {
        let table = lock(&TABLE);
        Some(table.live.range(range).next()?.1.allocation.clone())
    })
}

/// The allocation that holds the whole range.
pub fn find(address: Address, len: usize) -> Result<Arc<Allocation>> {
    let Some(found) = containing(address) else {
        let table = lock(&TABLE);
        let mut freed = table.freed.iter();
        let why = if freed.any(|&(start, len)| (start..start + len).contains(&address)) {
            format!("use after free: {address:#x} is in memory that has been freed")
        } else {
            format!("{address:#x} is not in any GPU allocation")
        };
        return Err(Failure::new(ILLEGAL_ADDRESS, why));
    };
    let offset = address - found.address;
    ensure!(
        len <= found.len - offset,
        ILLEGAL_ADDRESS,
        "out of bounds: {len} bytes at offset {offset} of an allocation of {} bytes",
        found.len
    );
    Ok(found)
}

/// Like [`find`], but an empty range may have any address.
pub fn check(address: Address, len: usize) -> Result {
    access(address, len, |_| ())
}

/// Calls `visit` with a host pointer that is valid for `len` bytes, unless `len` is 0.
pub fn access(address: Address, len: usize, visit: impl FnOnce(*mut u8)) -> Result {
    if len > 0 {
        let found = find(address, len)?;
        visit(found.pages.start().wrapping_add(address - found.address));
    }
    Ok(())
}

pub fn read(address: Address, len: usize) -> Result<Vec<u8>> {
    let mut data = Vec::<u8>::new();
    access(address, len, |source| {
        data.reserve_exact(len);
        // SAFETY: `access` vouches for the source; the copy fills the room just reserved.
        unsafe {
            source.copy_to_nonoverlapping(data.as_mut_ptr(), len);
            data.set_len(len);
        }
    })?;
    Ok(data)
}

pub fn write(address: Address, data: &[u8]) -> Result {
    access(address, data.len(), |target| {
        // SAFETY: `access` vouches for the target, and no reference points into simulated memory.
        unsafe { target.copy_from_nonoverlapping(data.as_ptr(), data.len()) };
    })
}

pub fn copy(target: Address, source: Address, len: usize) -> Result {
    write(target, &read(source, len)?)
}

/// An atomic integer: valid for any bits, and safe to share with other processes.
pub trait Word {}
impl Word for AtomicU32 {}
impl Word for AtomicU64 {}

/// Calls `visit` with the word at `address`.
pub fn word<W: Word, T>(address: Address, visit: impl FnOnce(&W) -> T) -> Result<T> {
    ensure!(
        address.is_multiple_of(size_of::<W>()),
        ILLEGAL_ADDRESS,
        "{address:#x} is misaligned"
    );
    let found = find(address, size_of::<W>())?;
    // SAFETY: the word is in bounds, and `found` keeps it mapped. It is aligned because pages and
    // allocations both start at multiples of its size.
    Ok(visit(unsafe {
        &*found.pages.start().add(address - found.address).cast()
    }))
}
