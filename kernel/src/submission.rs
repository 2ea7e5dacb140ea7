//! A launch on its way through the libraries whose work it is.

use std::ffi::c_void;
use std::fmt;

use crate::backend::{Key, Leases, Party, Site};
use crate::driver::Config;
use crate::error::Result;
use crate::function::{Function, Mode};

/// A party to a launch.
#[derive(Clone, Copy)]
pub(crate) struct Involved<'a> {
    pub key: Key,
    pub party: &'a dyn Party,
    /// Whether the launch is a collective of this party.
    pub is_collective: bool,
}

/// A launch that has passed its checks. Whoever makes one vouches for the kernel and its arguments, and
/// keeps the stream, the module and all that the arguments point to.
pub struct Submission<'s, 'a> {
    pub(crate) function: &'s Function,
    pub(crate) config: Config,
    pub(crate) mode: Mode,
    pub(crate) pointers: &'s mut [*mut c_void],
    pub(crate) leases: &'s mut Leases<'a>,
    /// Those that it has yet to pass through.
    pub(crate) parties: &'s [Involved<'a>],
}

impl Submission<'_, '_> {
    /// Hands it to its next party, or to the driver after the last.
    #[inline(always)]
    pub fn proceed(&mut self, site: &Site<'_>) -> Result<()> {
        if let Some(next) = self.parties.split_off_first() {
            return next.party.submit(site, next.is_collective, self);
        }
        self.leases.confirm();
        // SAFETY: see the type.
        Ok(unsafe { (self.function).launch(&mut self.config, &self.mode, self.pointers) }?)
    }
}

impl fmt::Debug for Submission<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Submission").field(self.function).finish()
    }
}
