//! The arguments of a launch: checking them, and keeping what they point to alive.

use std::ffi::c_void;

use cudarc::driver::sys::CUdeviceptr;
use gpucomm_buffer::{Buffer, BufferMut, Lease};

use crate::backend::{Handle, Site};
use crate::error::Result;

/// Nothing is done with an argument until the launch, so that a refusal changes nothing.
pub(crate) enum Argument<'a> {
    /// The address and the size of a value that is borrowed for `'a`.
    Value(*const c_void, usize),
    Handle(&'a dyn Handle),
    Pointer(Memory<'a>),
    /// Memory that the kernel reaches in some other way. It is no parameter.
    Indirect(Memory<'a>),
}

pub(crate) enum Memory<'a> {
    Read(&'a dyn Read),
    Write(&'a mut dyn Write),
}

/// A [`Buffer`] of any type.
pub(crate) trait Read {
    fn lend<'a>(&'a self, site: &Site<'a>, allows_slices: bool) -> Result<Lease<'a>>;
}

/// A [`BufferMut`] of any type.
pub(crate) trait Write {
    fn lend<'a>(&'a mut self, site: &Site<'a>, allows_slices: bool) -> Result<Lease<'a>>;
}

impl<B: Buffer> Read for B {
    fn lend<'a>(&'a self, site: &Site<'a>, allows_slices: bool) -> Result<Lease<'a>> {
        Ok(match &site.graph {
            None => self.lease(site.stream)?.tentative(),
            Some(graph) => graph.lend(self, site.stream, false, allows_slices)?.lease(),
        })
    }
}

impl<B: BufferMut> Write for B {
    fn lend<'a>(&'a mut self, site: &Site<'a>, allows_slices: bool) -> Result<Lease<'a>> {
        Ok(match &site.graph {
            None => self.lease_mut(site.stream)?.tentative(),
            Some(graph) => graph.lend(self, site.stream, true, allows_slices)?.lease(),
        })
    }
}

impl<'a> Memory<'a> {
    /// A lease that counts only once it is confirmed.
    #[inline]
    pub fn lend(self, site: &Site<'a>, allows_slices: bool) -> Result<Lease<'a>> {
        match self {
            Self::Read(buffer) => buffer.lend(site, allows_slices),
            Self::Write(buffer) => buffer.lend(site, allows_slices),
        }
    }
}

impl Argument<'_> {
    /// The size of its parameter, if it has one.
    #[inline]
    pub fn size(&self) -> Option<usize> {
        match self {
            Self::Value(_, size) => Some(*size),
            Self::Handle(handle) => Some(handle.bytes().len()),
            Self::Pointer(_) => Some(size_of::<CUdeviceptr>()),
            Self::Indirect(_) => None,
        }
    }
}

/// Why arguments of the `given` sizes do not suit parameters of the `wanted` ones.
#[cold]
pub(crate) fn mismatch(wanted: &[usize], given: &[usize]) -> String {
    let differing = (1..)
        .zip(wanted.iter().zip(given))
        .find(|(_, (a, b))| a != b);
    let problem = match differing.filter(|_| wanted.len() == given.len()) {
        Some((nth, (wanted, given))) => {
            format!("argument {nth} has {given} bytes, and its parameter {wanted}")
        }
        None => format!(
            "it takes {} arguments, and got {}",
            wanted.len(),
            given.len()
        ),
    };
    format!("{problem}; give it arguments of {wanted:?} bytes, not {given:?}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mismatch_names_the_count_or_the_first_wrong_argument() {
        assert_eq!(
            mismatch(&[8, 8, 4], &[8, 4, 8]),
            "argument 2 has 4 bytes, and its parameter 8; give it arguments of [8, 8, 4] bytes, \
             not [8, 4, 8]"
        );
        assert!(mismatch(&[8, 4], &[4]).starts_with("it takes 2 arguments, and got 1;"));
    }
}
