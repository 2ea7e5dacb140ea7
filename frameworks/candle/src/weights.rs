//! Reading parts of a safetensors file.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Tensor};
use safetensors::tensor::{Metadata, TensorInfo};

use crate::split::Cut;
use crate::{Error, Result};

/// The bytes that give the length of the header.
const PREFIX: u64 = 8;

/// The longest header that the format allows.
const MAX_HEADER: u64 = 100_000_000;

/// An open safetensors file, of which each rank [loads](crate::TensorParallel::load) only its parts.
///
/// The file is read and not mapped, so no change to it can corrupt memory.
#[derive(Debug)]
pub struct Weights {
    path: PathBuf,
    file: File,
    header: Metadata,
    data_start: u64,
}

impl Weights {
    /// Reads the file's header.
    ///
    /// # Errors
    ///
    /// Returns [`Error::File`] if it cannot be read, is of another format, or is cut short.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::read_header(path).map_err(|problem| Error::file(path, problem))
    }

    fn read_header(path: &Path) -> Result<Self, Box<dyn std::error::Error>> {
        const FOREIGN: &str = "it is not a safetensors file";
        let file = File::open(path)?;
        let (size, mut prefix) = (file.metadata()?.len(), [0; PREFIX as usize]);
        if size >= PREFIX {
            file.read_exact_at(&mut prefix, 0)?;
        }
        let len = u64::from_le_bytes(prefix);
        if len > MAX_HEADER || PREFIX + len > size {
            return Err(format!("{FOREIGN}, or only the start of one; fetch it again").into());
        }
        let mut header = vec![0; len as usize];
        file.read_exact_at(&mut header, PREFIX)?;
        let header: Metadata =
            serde_json::from_slice(&header).map_err(|error| format!("{FOREIGN}: {error}"))?;
        let data_start = PREFIX + len;
        let needed = data_start.saturating_add(header.data_len() as u64);
        if size < needed {
            return Err(format!("it has only {size} of its {needed} bytes; fetch it again").into());
        }
        Ok(Self {
            path: path.to_owned(),
            file,
            header,
            data_start,
        })
    }

    /// Whether the file has a tensor of that name.
    pub fn contains(&self, name: &str) -> bool {
        self.header.info(name).is_some()
    }

    pub(crate) fn dims(&self, name: &str) -> Result<&[usize]> {
        Ok(&self.info(name)?.shape)
    }

    pub(crate) fn note(&self, key: &str) -> Option<&str> {
        Some(self.header.metadata().as_ref()?.get(key)?)
    }

    pub(crate) fn error(&self, problem: impl ToString) -> Error {
        Error::file(&self.path, problem)
    }

    /// This rank's part of a tensor, on the CPU. `cut` must fit its shape.
    pub(crate) fn read(&self, name: &str, cut: Option<&Cut>, dtype: DType) -> Result<Tensor> {
        let info = self.info(name)?;
        let ((start, end), mut dims) = (info.data_offsets, info.shape.clone());
        let mut spans = Vec::new();
        match cut.filter(|cut| cut.own_len() < cut.whole_len()) {
            None => spans.push(start..end),
            Some(cut) => {
                let inner: usize = dims[cut.dim + 1..].iter().product();
                let stride = inner * info.dtype.bitsize() / 8;
                for outer in 0..dims[..cut.dim].iter().product() {
                    let at = |index| start + (outer * cut.whole_len() + index) * stride;
                    spans.extend(cut.own_ranges().map(|it| at(it.start)..at(it.end)));
                }
            }
        }
        cut.inspect(|cut| dims[cut.dim] = cut.own_len());
        let mut bytes = Vec::with_capacity(spans.iter().map(|span| span.len()).sum());
        for span in spans {
            let (filled, offset) = (bytes.len(), self.data_start + span.start as u64);
            bytes.resize(filled + span.len(), 0);
            let outcome = self.file.read_exact_at(&mut bytes[filled..], offset);
            outcome.map_err(|error| self.error(format!("cannot read `{name}`: {error}")))?;
        }
        let convert = || {
            let stored = DType::try_from(info.dtype)?;
            Tensor::from_raw_buffer(&bytes, stored, &dims, &Device::Cpu)?.to_dtype(dtype)
        };
        convert().map_err(|error| self.error(format!("cannot convert `{name}`: {error}")))
    }

    fn info(&self, name: &str) -> Result<&TensorInfo> {
        self.header.info(name).ok_or_else(|| {
            let mut names = self.header.offset_keys();
            names.sort_by_key(|it| !it.ends_with(name));
            names.truncate(3);
            self.error(format!(
                "it has no tensor `{name}`, but has some like {names:?}"
            ))
        })
    }
}
