//! NCCL's allocator, registered buffers and windows.

use std::ffi::c_int;
use std::sync::{Arc, Weak};

use super::communicator::{COMMUNICATORS, Communicator};
use super::{INVALID_ARGUMENT, call_hastily, call_since, cuda_failed, group};
use crate::cuda::context;
use crate::ffi::{Handles, Out, Result, Status, ensure};
use crate::memory::{self, Address, Kind};
use crate::settings::Version;

const REGISTRATION: Version = Version(2, 19, 0);
const WINDOWS_SINCE: Version = Version(2, 27, 0);
const GRANULARITY: usize = 2 << 20;
const WINDOW_ALIGNMENT: usize = 4096;

#[derive(Clone)]
pub struct Registered {
    owner: Weak<Communicator>,
    address: Address,
    len: usize,
    /// For a window, where it starts on each rank and how long it is there.
    pub ranks: Arc<[(Address, usize)]>,
}

static BUFFERS: Handles<Registered> = Handles::new("registered buffer", INVALID_ARGUMENT);
pub static WINDOWS: Handles<Registered> = Handles::new("window", INVALID_ARGUMENT);

pub fn owned(
    table: &Handles<Registered>,
    handle: usize,
    communicator: &Arc<Communicator>,
) -> Result<Registered> {
    let found = table.get(handle)?;
    ensure!(
        found.owner.as_ptr() == Arc::as_ptr(communicator),
        INVALID_ARGUMENT,
        "it belongs to another communicator"
    );
    Ok(found)
}

fn deregister(table: &Handles<Registered>, communicator: usize, handle: usize) -> Result {
    let communicator = COMMUNICATORS.get(communicator)?;
    if handle == 0 {
        return Ok(());
    }
    let found = owned(table, handle, &communicator)?;
    table.remove(handle)?;
    ensure!(
        memory::check(found.address, found.len).is_ok(),
        INVALID_ARGUMENT,
        "the memory was freed while it was registered"
    );
    Ok(())
}

/// Called when a communicator ends, which ends its registrations.
pub fn forget(communicator: &Communicator) {
    for table in [&BUFFERS, &WINDOWS] {
        table.retain(|found| !std::ptr::eq(found.owner.as_ptr(), communicator));
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclMemAlloc(out: Out<Address>, len: usize) -> Status {
    call_since(REGISTRATION, "ncclMemAlloc", || {
        if len == 0 {
            return out.set(0);
        }
        let device = context::current_or_default().map_err(cuda_failed)?.device;
        out.set(memory::allocate(Kind::Library, device, len, GRANULARITY).map_err(cuda_failed)?)
    })
}

/// Unmaps at once: unlike `cuMemFree`, this does not wait for any stream.
#[unsafe(no_mangle)]
extern "C" fn ncclMemFree(address: Address) -> Status {
    call_since(REGISTRATION, "ncclMemFree", || match address {
        0 => Ok(()),
        _ => memory::check_start(address, &[Kind::Library]).and_then(|()| memory::free(address)),
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommRegister(
    handle: usize,
    address: Address,
    len: usize,
    out: Out<usize>,
) -> Status {
    call_since(REGISTRATION, "ncclCommRegister", || {
        let communicator = Communicator::ready(handle)?;
        communicator.check_buffer(address, len)?;
        let owner = Arc::downgrade(&communicator);
        out.set(BUFFERS.insert(Registered {
            owner,
            address,
            len,
            ranks: Arc::default(),
        }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDeregister(handle: usize, registration: usize) -> Status {
    call_since(REGISTRATION, "ncclCommDeregister", || {
        deregister(&BUFFERS, handle, registration)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommWindowRegister(
    handle: usize,
    address: Address,
    len: usize,
    out: Out<usize>,
    _flags: c_int,
) -> Status {
    const NAME: &str = "ncclCommWindowRegister";
    call_hastily(WINDOWS_SINCE, NAME, || {
        let communicator = Communicator::active(handle)?;
        ensure!(len > 0, INVALID_ARGUMENT, "a window cannot be empty");
        communicator.check_buffer(address, len)?;
        ensure!(
            memory::find(address, len)?.kind == Kind::Library
                && address.is_multiple_of(WINDOW_ALIGNMENT),
            INVALID_ARGUMENT,
            "a window needs memory from ncclMemAlloc, aligned to {WINDOW_ALIGNMENT} bytes"
        );
        out.set(0)?;
        group::perform(&communicator.clone(), async move {
            let all = communicator
                .host
                .compare(NAME, [address as i64, len as i64])
                .await?;
            let ranks = all
                .iter()
                .map(|&[address, len]| (address as Address, len as usize))
                .collect();
            let owner = Arc::downgrade(&communicator);
            out.set(WINDOWS.insert(Registered {
                owner,
                address,
                len,
                ranks,
            }))
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommWindowDeregister(handle: usize, window: usize) -> Status {
    call_since(WINDOWS_SINCE, "ncclCommWindowDeregister", || {
        deregister(&WINDOWS, handle, window)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclWinGetUserPtr(handle: usize, window: usize, out: Out<Address>) -> Status {
    call_since(Version(2, 29, 2), "ncclWinGetUserPtr", || {
        out.set(owned(&WINDOWS, window, &Communicator::ready(handle)?)?.address)
    })
}
