//! Release numbers.

use std::fmt;
use std::str::FromStr;

use crate::Error;

/// A release of a library, of CUDA or of the driver.
///
/// It parses from the forms that people and packages use. Missing parts are zero, and whatever
/// follows the numbers is ignored.
///
/// ```
/// use gpucomm_locate::Version;
///
/// assert_eq!("v2.18.3-1".parse::<Version>()?, Version::new(2, 18, 3));
/// assert_eq!(format!("{:#}", Version::new(2, 19, 0)), "2.19");
/// # Ok::<(), gpucomm_locate::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    /// The first number.
    pub major: u32,
    /// The second number.
    pub minor: u32,
    /// The third number.
    pub patch: u32,
}

impl Version {
    /// The release `major.minor.patch`.
    pub const fn new(major: u32, minor: u32, patch: u32) -> Self {
        Self {
            major,
            minor,
            patch,
        }
    }

    /// Decodes CUDA's integer form, in which 12080 is 12.8.
    pub const fn from_cuda_code(code: u32) -> Self {
        Self::new(code / 1000, code % 1000 / 10, 0)
    }

    /// Decodes NCCL's integer form, in which 22809 is 2.28.9 and 2804 is 2.8.4.
    #[doc(hidden)]
    pub const fn from_nccl_code(code: u32) -> Self {
        let scale = if code < 10000 { 1000 } else { 10000 };
        Self::new(code / scale, code % scale / 100, code % 100)
    }

    /// The first release with the same major and minor number.
    pub(crate) const fn series(self) -> Self {
        Self::new(self.major, self.minor, 0)
    }

    /// Reads the numbers that `text` starts with, and returns them with the rest of it.
    pub(crate) fn split_from(text: &str) -> Option<(Self, &str)> {
        fn number(text: &str) -> Option<(u32, &str)> {
            let end = text
                .find(|c: char| !c.is_ascii_digit())
                .unwrap_or(text.len());
            Some((text[..end].parse().ok()?, &text[end..]))
        }
        let (major, mut rest) = number(text)?;
        let mut parts = [0; 2];
        for part in &mut parts {
            match rest.strip_prefix('.').and_then(number) {
                Some(next) => (*part, rest) = next,
                None => break,
            }
        }
        Some((Self::new(major, parts[0], parts[1]), rest))
    }

    /// The version that `text` starts with.
    pub(crate) fn leading(text: &str) -> Option<Self> {
        Self::split_from(text).map(|(version, _)| version)
    }
}

/// The alternate form, `{:#}`, leaves out a patch number of zero.
impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            major,
            minor,
            patch,
        } = self;
        if f.alternate() && *patch == 0 {
            f.pad(&format!("{major}.{minor}"))
        } else {
            f.pad(&format!("{major}.{minor}.{patch}"))
        }
    }
}

impl fmt::Debug for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")
    }
}

impl FromStr for Version {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let trimmed = text.trim();
        let numbers = trimmed.strip_prefix(['v', 'V']).unwrap_or(trimmed);
        let (version, rest) = Self::split_from(numbers).ok_or_else(|| invalid(text))?;
        let has_patch = numbers[..numbers.len() - rest.len()].matches('.').count() == 2;
        // A dot may start a suffix (`.post1`) only after all three numbers: `2.x` is no release.
        let is_suffix = rest.len() > 1
            && (rest.starts_with(['-', '+', '~'])
                || has_patch && rest.starts_with(['.', 'a', 'b', 'r']))
            && !rest.contains(char::is_whitespace);
        if rest.is_empty() || is_suffix {
            Ok(version)
        } else {
            Err(invalid(text))
        }
    }
}

fn invalid(text: &str) -> Error {
    Error::InvalidVersion {
        text: text.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_versions_as_people_type_them() {
        for (text, expected) in [
            ("2.6", (2, 6, 0)),
            ("v2.6.0", (2, 6, 0)),
            (" 12\n", (12, 0, 0)),
            ("2.18.3-1", (2, 18, 3)),
            ("2.28.9+cuda13.0", (2, 28, 9)),
            ("2.18.3-1+cuda12.1", (2, 18, 3)),
            ("2.26.2.post1", (2, 26, 2)),
            ("3.9.1.0", (3, 9, 1)),
            ("3.10.0rc1", (3, 10, 0)),
            ("450.80.02", (450, 80, 2)),
        ] {
            let Version {
                major,
                minor,
                patch,
            } = text.parse().unwrap();
            assert_eq!((major, minor, patch), expected, "{text}");
        }
    }

    #[test]
    fn refuses_what_is_not_a_version() {
        for text in [
            "",
            "v",
            "latest",
            "2.",
            "2.x",
            "2..3",
            "2,18",
            "-2",
            "2.6 3",
            "2.99999999999",
            "2.1.99999999999",
        ] {
            assert!(text.parse::<Version>().is_err(), "{text}");
        }
    }

    #[test]
    fn orders_by_number_and_not_by_text() {
        assert!(Version::new(2, 9, 9) < Version::new(2, 10, 0));
    }
}
