//! The errors of this crate, which each library turns into its own.

use cudarc::driver::DriverError;

/// The result of a call in this crate, before a library has converted it. The box lets a launch
/// return its success in a register.
pub type Result<T, E = Box<Error>> = std::result::Result<T, E>;

/// Why code was not loaded, or a kernel not launched.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A rank has failed, or this process is the child of a fork.
    #[error(transparent)]
    Job(#[from] gpucomm_bootstrap::Error),

    /// A buffer cannot be used.
    #[error(transparent)]
    Buffer(#[from] gpucomm_buffer::Error),

    /// The CUDA driver refused a call.
    #[error(transparent)]
    Cuda(#[from] DriverError),

    /// The stream is of another context than the module. These are their GPUs.
    #[error(
        "the stream belongs to a context on GPU {0}, and the kernel to another on GPU {1}; load the \
         code there too"
    )]
    WrongDevice(usize, usize),

    /// The code with this name cannot be used, for this reason.
    #[error("{0}: {1}")]
    Code(&'static str, String),

    /// The kernel with this name cannot be launched like that, for this reason.
    #[error("{0}: {1}")]
    Launch(&'static str, String),

    /// An error of one of the libraries.
    #[error(transparent)]
    Library(Box<dyn std::error::Error + Send + Sync>),
}

macro_rules! box_from {
    ($($cause:ty),*) => {$(
        impl From<$cause> for Box<Error> {
            #[cold]
            fn from(cause: $cause) -> Self {
                Self::new(cause.into())
            }
        }
    )*};
}

box_from!(gpucomm_bootstrap::Error, gpucomm_buffer::Error, DriverError);
