//! The arguments of a launch: checking them, and keeping what they point to alive.
//!
//! A launch takes the driver about 3 µs, and may take us a twentieth of that. So each argument is
//! handled where its type is known, and the lists are used again.

use std::cell::Cell;
use std::ffi::c_void;
use std::mem::{self, ManuallyDrop};
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};

use cudarc::driver::sys::CUdeviceptr;
use gpucomm_buffer::{Buffer, BufferMut};

use crate::backend::{Handle, Key, Leases, Party, Site};
use crate::error::Result;
use crate::submission::Involved;

/// Nothing is done with an argument until the launch, so that a refusal changes nothing.
#[derive(Default)]
pub(crate) struct Arguments<'a> {
    /// Where each value is, as the driver takes them.
    pub pointers: Vec<*mut c_void>,
    /// The place and the size of the first one that does not fit its parameter.
    misfit: Option<(usize, usize)>,
    loans: Vec<Loan<'a>>,
    /// All that the launch is work of, once each and in the order of their locks.
    pub parties: Vec<Involved<'a>>,
    pub leases: Leases<'a>,
}

struct Loan<'a> {
    lender: Lender<'a>,
    /// The argument that is to be the memory's address, if any is.
    place: Option<usize>,
    address: CUdeviceptr,
}

#[derive(Clone, Copy)]
pub(crate) enum Lender<'a> {
    Read(&'a dyn Read),
    /// A `&'a mut`, which would make a launch invariant in `'a`.
    Write(NonNull<dyn Write + 'a>),
    Handle(&'a dyn Handle),
}

/// A [`Buffer`] of any type.
pub(crate) trait Read {
    fn lend<'a>(&'a self, site: &Site<'a>, leases: &mut Leases<'a>) -> Result<CUdeviceptr>;
}

/// A [`BufferMut`] of any type.
pub(crate) trait Write {
    fn lend<'a>(&'a mut self, site: &Site<'a>, leases: &mut Leases<'a>) -> Result<CUdeviceptr>;
}

impl<B: Buffer> Read for B {
    fn lend<'a>(&'a self, site: &Site<'a>, leases: &mut Leases<'a>) -> Result<CUdeviceptr> {
        match site.graph {
            None => Ok(leases.keep(self.lease(site.stream)?)),
            Some(_) => lend_to_graph(self, site, false),
        }
    }
}

impl<B: BufferMut> Write for B {
    fn lend<'a>(&'a mut self, site: &Site<'a>, leases: &mut Leases<'a>) -> Result<CUdeviceptr> {
        match site.graph {
            None => Ok(leases.keep(self.lease_mut(site.stream)?)),
            Some(_) => lend_to_graph(self, site, true),
        }
    }
}

#[cold]
fn lend_to_graph(buffer: &impl Buffer, site: &Site<'_>, writes: bool) -> Result<CUdeviceptr> {
    let graph = site
        .graph
        .as_ref()
        .ok_or(gpucomm_buffer::Error::Capturing)?;
    let captured = graph.lend(buffer, site.stream, writes, site.allows_slices)?;
    Ok(captured.lease().ptr())
}

impl<'a> Arguments<'a> {
    /// Adds the `size` bytes at `value`, which are borrowed for `'a`.
    #[inline(always)]
    pub fn push(&mut self, parameters: &[usize], value: *const c_void, size: usize) {
        let place = self.pointers.len();
        if parameters.get(place) != Some(&size) {
            self.misfit.get_or_insert((place, size));
        }
        self.pointers.push(value.cast_mut());
    }

    /// Adds something that must be kept for the launch. Its address goes to `place`.
    #[inline(always)]
    pub fn borrow(&mut self, lender: Lender<'a>, place: Option<usize>) {
        self.loans.push(Loan {
            lender,
            place,
            address: 0,
        });
    }

    /// Of parties with one key, the last stands for all.
    #[inline(always)]
    pub fn involve(&mut self, key: Key, party: &'a dyn Party, is_collective: bool) {
        let new = || Involved {
            key,
            party,
            is_collective,
        };
        match &mut *self.parties {
            [] => self.parties.push(new()),
            [only] if only.key == key => (only.party, only.is_collective) = (party, is_collective),
            _ => self.involve_another(new()),
        }
    }

    #[cold]
    fn involve_another(&mut self, new: Involved<'a>) {
        match self.parties.binary_search_by_key(&new.key, |it| it.key) {
            Ok(at) => self.parties[at] = new,
            Err(at) => self.parties.insert(at, new),
        }
    }

    /// Why they do not suit these parameters, if they do not.
    #[inline(always)]
    pub fn mismatch(&self, parameters: &[usize]) -> Option<String> {
        let fits = self.misfit.is_none() && self.pointers.len() == parameters.len();
        (!fits).then(|| self.explain(parameters))
    }

    #[cold]
    fn explain(&self, wanted: &[usize]) -> String {
        let (count, given) = (wanted.len(), self.pointers.len());
        let problem = match self.misfit.filter(|_| count == given) {
            Some((place, size)) => format!("argument {} has {size} bytes", place + 1),
            None => format!("it takes {count} arguments, and got {given}"),
        };
        format!("{problem}; give it arguments of {wanted:?} bytes")
    }

    /// Leases all memory, and fills in its addresses.
    ///
    /// # Safety
    ///
    /// It is called once, and nothing is added afterwards.
    #[inline(always)]
    pub unsafe fn lend(&mut self, site: &Site<'a>) -> Result<()> {
        let leases = &mut self.leases;
        for loan in &mut self.loans {
            match loan.lender {
                Lender::Read(buffer) => loan.address = buffer.lend(site, leases)?,
                Lender::Write(mut buffer) => {
                    // SAFETY: it was borrowed exclusively for `'a`, and this is its only use.
                    loan.address = unsafe { buffer.as_mut() }.lend(site, leases)?;
                }
                Lender::Handle(handle) => handle.lend(site, leases)?,
            }
            if let Some(place) = loan.place {
                self.pointers[place] = ptr::from_mut(&mut loan.address).cast();
            }
        }
        Ok(())
    }
}

thread_local! {
    static SPARE: Cell<Option<Box<Arguments<'static>>>> = const { Cell::new(None) };
}

/// [`Arguments`] whose allocations serve this thread's next launch too.
pub(crate) struct Recycled<'a>(ManuallyDrop<Box<Arguments<'a>>>);

impl Recycled<'_> {
    #[inline(always)]
    pub fn new() -> Self {
        let spare = SPARE
            .try_with(Cell::take)
            .ok()
            .flatten()
            .unwrap_or_default();
        // SAFETY: its lists are empty, so it holds no reference.
        let spare = unsafe { mem::transmute::<Box<Arguments<'static>>, Box<Arguments<'_>>>(spare) };
        Self(ManuallyDrop::new(spare))
    }
}

impl Drop for Recycled<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.leases.end();
        self.pointers.clear();
        self.loans.clear();
        self.parties.clear();
        self.misfit = None;
        // SAFETY: the box is not touched again. Its lists are empty, so it holds no reference.
        let spare = unsafe {
            let own = ManuallyDrop::take(&mut self.0);
            mem::transmute::<Box<Arguments<'_>>, Box<Arguments<'static>>>(own)
        };
        let _ = SPARE.try_with(|slot| slot.set(Some(spare)));
    }
}

impl<'a> Deref for Recycled<'a> {
    type Target = Arguments<'a>;

    #[inline(always)]
    fn deref(&self) -> &Arguments<'a> {
        &self.0
    }
}

impl DerefMut for Recycled<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mismatch(wanted: &[usize], given: &[usize]) -> Option<String> {
        let mut arguments = Recycled::new();
        (given.iter()).for_each(|&size| arguments.push(wanted, ptr::null(), size));
        arguments.mismatch(wanted)
    }

    #[test]
    fn a_mismatch_names_the_count_or_the_first_wrong_argument_and_is_then_forgotten() {
        for (given, problem) in [
            (&[8, 4, 8][..], "argument 2 has 4 bytes"),
            (&[8, 8], "it takes 3 arguments, and got 2"),
            (&[8, 8, 4, 4], "it takes 3 arguments, and got 4"),
        ] {
            let expected = format!("{problem}; give it arguments of [8, 8, 4] bytes");
            assert_eq!(mismatch(&[8, 8, 4], given), Some(expected));
            assert_eq!(mismatch(&[8, 8, 4], &[8, 8, 4]), None);
        }
    }
}
