//! The layout of the device API's structs, as the headers of some device code had it.
//!
//! `gpucomm-build` compiles `nccl_layout.cu` into that code, and that file describes the format.

use std::ffi::c_void;

use gpucomm_kernel::backend::Image;
use gpucomm_locate::{Loaded, Version};

use crate::{Error, Result};

const NAME_BYTES: usize = 40;
const ENTRY_BYTES: usize = NAME_BYTES + 8;

/// The first release in which a communicator can be revoked without freeing what a kernel uses.
const OLDEST: Version = Version::new(2, 28, 7);

/// The structs of the device API carry their release from here on.
const FIRST_VERSIONED: Version = Version::new(2, 29, 2);

/// From here on, NCCL converts those of earlier releases or refuses them.
const FIRST_TO_CONVERT: Version = Version::new(2, 29, 7);

#[derive(Clone, Copy)]
pub(super) struct Layout<'a> {
    /// The code's name, for messages.
    code: &'static str,
    bytes: &'a [u8],
    release: Version,
}

/// One of NCCL's structs, aligned for any of them.
pub(super) struct Struct<'a> {
    layout: Layout<'a>,
    name: &'static str,
    words: Vec<u128>,
}

impl<'a> Layout<'a> {
    /// Fails unless the code was built for NCCL, and `loaded` can run it.
    pub fn of(image: &'a Image, loaded: Version) -> Result<Self> {
        Self::new(
            image.name,
            image.nccl.as_deref().unwrap_or_default(),
            loaded,
        )
    }

    /// As [`Layout::of`], for each launch. It gives only a number for the release.
    #[inline]
    pub fn release_of(image: &Image, loaded: &Loaded) -> Result<u32> {
        if let Some(&release) = image.served_nccl.get() {
            return Ok(release);
        }
        let (release, _) = Layout::of(image, loaded.version())?.require("release")?;
        Ok(*image.served_nccl.get_or_init(|| release as u32))
    }

    fn new(code: &'static str, bytes: &'a [u8], loaded: Version) -> Result<Self> {
        let refusal = |problem| {
            Err(Error::DeviceCode {
                name: code,
                problem,
            })
        };
        let Some((_, release, _)) = entries(bytes).next() else {
            return refusal(
                "it is not built for NCCL; add `.nccl(true)` in the build script".into(),
            );
        };
        let release = Version::from_nccl_code(release as u32);
        if loaded < OLDEST {
            return refusal(format!(
                "the device API needs NCCL {OLDEST}, and {loaded} is loaded; install a newer one"
            ));
        }
        let is_converted =
            loaded >= FIRST_TO_CONVERT && (FIRST_VERSIONED..loaded).contains(&release);
        if release != loaded && !is_converted {
            return refusal(format!(
                "it was built against NCCL {release}, which the loaded NCCL {loaded} cannot stand in \
                 for; build and run with the same NCCL_HOME"
            ));
        }
        Ok(Self {
            code,
            bytes,
            release,
        })
    }

    /// The offset and the size of a struct or a field, or the value of a constant.
    fn entry(self, name: &str) -> Option<(usize, usize)> {
        let is_it = |padded: &[u8]| padded.split(|&byte| byte == 0).next() == Some(name.as_bytes());
        let (_, offset, size) = entries(self.bytes).find(|(padded, ..)| is_it(padded))?;
        (size > 0).then_some((offset, size))
    }

    fn require(self, name: &str) -> Result<(usize, usize)> {
        self.entry(name).ok_or_else(|| Error::DeviceCode {
            name: self.code,
            problem: format!(
                "it was built against NCCL {}, which has no {name}; build it against a newer one",
                self.release
            ),
        })
    }

    pub fn constant(self, name: &str) -> Result<u64> {
        Ok(self.require(name)?.0 as u64)
    }

    /// Room for an `ncclDevComm`, and its size.
    pub fn communicator(self) -> Result<(Box<[u128]>, usize)> {
        let (_, size) = self.require("ncclDevComm")?;
        Ok((vec![0; size.div_ceil(16)].into(), size))
    }

    /// A struct as the headers initialize it.
    pub fn initialized(self, name: &'static str) -> Result<Struct<'a>> {
        let (offset, size) = self.require(name)?;
        let word = |bytes: &[u8]| {
            u128::from_ne_bytes(std::array::from_fn(|at| *bytes.get(at).unwrap_or(&0)))
        };
        Ok(Struct {
            layout: self,
            name,
            words: self.bytes[offset..][..size].chunks(16).map(word).collect(),
        })
    }
}

fn entries(bytes: &[u8]) -> impl Iterator<Item = (&[u8], usize, usize)> {
    let all = bytes.as_chunks::<ENTRY_BYTES>().0.iter();
    all.take_while(|entry| entry[0] != 0).map(|entry| {
        let number =
            |at: usize| u32::from_ne_bytes(std::array::from_fn(|i| entry[at + i])) as usize;
        let name = &entry[..NAME_BYTES];
        (name, number(NAME_BYTES), number(NAME_BYTES + 4))
    })
}

// A field is aligned to its size, so it lies in one word. Both of CUDA's targets are little-endian.
impl Struct<'_> {
    /// The word of a field, its shift there, and its largest value.
    fn place(&self, field: &str) -> Result<(usize, usize, u128)> {
        let (offset, size) = self.layout.require(&format!("{}.{field}", self.name))?;
        Ok((offset / 16, offset % 16 * 8, (1 << (size * 8)) - 1))
    }

    /// An integer field, if the release has it.
    pub fn get(&self, field: &str) -> Option<u64> {
        let (word, shift, mask) = self.place(field).ok()?;
        Some((self.words[word] >> shift & mask) as u64)
    }

    /// `value` fits the field.
    pub fn set(&mut self, field: &str, value: u64) -> Result<()> {
        let (word, shift, mask) = self.place(field)?;
        self.words[word] =
            self.words[word] & !(mask << shift) | (u128::from(value) & mask) << shift;
        Ok(())
    }

    pub fn as_mut_ptr(&mut self) -> *mut c_void {
        self.words.as_mut_ptr().cast()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A struct of 20 bytes that are all 0xaa, behind the entries.
    fn table(release: u32) -> Vec<u8> {
        let entries = [
            ("release", release, 4u32),
            ("s", 6 * ENTRY_BYTES as u32, 20),
            ("s.flag", 3, 1),
            ("s.count", 16, 4),
            ("s.later", 0, 0),
            ("", 0, 0),
        ];
        let encode = |(name, offset, size): (&str, u32, u32)| {
            let name = format!("{name:\0<NAME_BYTES$}");
            [name.as_bytes(), &offset.to_ne_bytes(), &size.to_ne_bytes()].concat()
        };
        [entries.map(encode).concat(), vec![0xaa; 20]].concat()
    }

    #[test]
    fn setting_a_field_leaves_the_defaults_of_the_others() {
        let table = table(23207);
        let layout = Layout::new("code", &table, Version::new(2, 32, 7)).unwrap();
        let mut it = layout.initialized("s").unwrap();
        it.set("flag", 1).and(it.set("count", 0x0102)).unwrap();
        let mut expected = [0xaa; 20];
        expected[3] = 1;
        expected[16..].copy_from_slice(&[2, 1, 0, 0]);
        let bytes = Vec::from_iter(it.words.iter().flat_map(|word| word.to_ne_bytes()));
        assert_eq!(bytes[..20], expected);
        assert_eq!([it.get("count"), it.get("later")], [Some(0x0102), None]);
        let error = it.set("later", 1).unwrap_err().to_string();
        assert!(
            error.contains("NCCL 2.32.7, which has no s.later"),
            "{error}"
        );
    }

    #[test]
    fn only_a_library_that_knows_the_layout_may_run_the_code() {
        for (built, loaded, is_served) in [
            (22809, 22809, true),
            (22803, 22803, false),
            (22807, 22809, false),
            (22809, 23207, false),
            (22902, 22903, false),
            (22902, 22907, true),
            (23007, 23207, true),
            (23207, 23007, false),
        ] {
            let (table, loaded) = (table(built), Version::from_nccl_code(loaded));
            let outcome = Layout::new("code", &table, loaded);
            assert_eq!(outcome.is_ok(), is_served, "{built} on {loaded}");
        }
        assert!(Layout::new("code", &[], Version::new(2, 32, 7)).is_err());
    }
}
