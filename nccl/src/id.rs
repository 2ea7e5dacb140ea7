//! The value through which ranks find each other.

use std::fmt;

use nccl_sys::ncclUniqueId;

use crate::library::check;
use crate::{Error, Result};

/// The value through which the ranks of one new communicator find each other.
///
/// [`Communicator::connect`](crate::Communicator::connect) needs none. A framework with a control
/// plane of its own makes one on one rank, sends its bytes to the others, and calls
/// [`Communicator::from_ids`](crate::Communicator::from_ids) on all.
#[derive(Clone, Copy)]
#[repr(transparent)]
#[doc(alias = "ncclUniqueId")]
pub struct UniqueId(pub(crate) ncclUniqueId);

impl UniqueId {
    /// The length of an id in bytes.
    pub const LEN: usize = size_of::<ncclUniqueId>();

    /// Makes an id, and starts the thread in this process that the ranks will contact.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Library`] if NCCL cannot be found or loaded, and [`Error::Nccl`] if it
    /// cannot make the id.
    #[doc(alias = "ncclGetUniqueId")]
    pub fn new() -> Result<Self> {
        let library = nccl_sys::load()?;
        let mut id = Self::zeroed();
        // SAFETY: `id` is writable.
        check(library, "ncclGetUniqueId", unsafe {
            library.ncclGetUniqueId()?(&mut id.0)
        })?;
        Ok(id)
    }

    /// The bytes to send to the other ranks.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        self.0.internal.map(|byte| byte.to_ne_bytes()[0])
    }

    /// Reads what [`UniqueId::to_bytes`] gave.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Length`] unless there are [`LEN`](Self::LEN) bytes.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let bytes: [u8; Self::LEN] = bytes.try_into().map_err(|_| Error::Length {
            operation: "UniqueId::from_bytes",
            argument: "bytes",
            expected: Self::LEN,
            found: bytes.len(),
        })?;
        Ok(Self(ncclUniqueId {
            internal: bytes.map(|byte| std::ffi::c_char::from_ne_bytes([byte])),
        }))
    }

    pub(crate) fn zeroed() -> Self {
        Self(ncclUniqueId {
            internal: [0; Self::LEN],
        })
    }
}

/// Shows nothing of the id, since it admits its holder to the communicator.
impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UniqueId").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_survive_a_round_trip() {
        let bytes: [u8; UniqueId::LEN] = std::array::from_fn(|i| 255 - i as u8);
        assert_eq!(UniqueId::from_bytes(&bytes).unwrap().to_bytes(), bytes);
    }

    #[test]
    fn a_truncated_id_is_refused_with_both_lengths() {
        let message = UniqueId::from_bytes(&[0; 100]).unwrap_err().to_string();
        assert!(
            message.contains("has 100 elements; give it exactly 128"),
            "{message}"
        );
    }
}
