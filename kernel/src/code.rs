//! Device code as the build leaves it.

use std::fmt;

/// Embeds the [`DeviceCode`] that `gpucomm_build::Kernel` compiled under this name.
#[macro_export]
macro_rules! include_device_code {
    ($name:literal) => {{
        const IMAGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/", $name, ".fatbin"));
        // SAFETY: the build script wrote this file, which is nvcc's output or empty.
        unsafe { $crate::DeviceCode::new($name, IMAGE) }
    }};
}

/// Compiled kernels. [`include_device_code!`] makes one.
#[derive(Clone, Copy)]
pub struct DeviceCode<'a> {
    pub(crate) name: &'static str,
    pub(crate) image: &'a [u8],
}

impl<'a> DeviceCode<'a> {
    /// Wraps device code from another source, such as NVRTC. `name` is for messages.
    ///
    /// # Safety
    ///
    /// `image` is empty, a whole cubin or fatbin, or PTX that ends in a zero byte. The driver trusts the
    /// sizes inside it.
    pub const unsafe fn new(name: &'static str, image: &'a [u8]) -> Self {
        Self { name, image }
    }

    /// Whether there is no code, because the program was built without nvcc or a library's headers.
    pub const fn is_empty(&self) -> bool {
        self.image.is_empty()
    }
}

impl fmt::Debug for DeviceCode<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceCode({}, {} bytes)", self.name, self.image.len())
    }
}
