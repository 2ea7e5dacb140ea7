//! Typed access to environment variables.

use std::{collections::HashMap, str::FromStr, time::Duration};

use crate::{Error, Result};

/// Long enough for a checkpoint or an evaluation pass that only one rank runs.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// Longer timeouts mean "never", and would overflow an `Instant`.
pub(crate) const LONGEST_TIMEOUT: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

/// The variables of a process. An empty variable counts as unset.
#[derive(Default)]
pub(crate) struct Environment(HashMap<String, String>);

impl Environment {
    pub fn current() -> Self {
        std::env::vars_os()
            .filter_map(|(name, value)| {
                Some((
                    name.into_string().ok()?,
                    value.to_string_lossy().into_owned(),
                ))
            })
            .collect()
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0
            .get(name)
            .map(|value| value.trim())
            .filter(|value| !value.is_empty())
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub fn number<T: FromStr>(&self, name: &'static str) -> Result<Option<T>> {
        let parse = |text: &str| {
            text.parse()
                .map_err(|_| Error::setting(name, format!("{text:?} is not a number in range")))
        };
        self.get(name).map(parse).transpose()
    }

    /// A number that must be set because the variable `beside` is.
    pub fn required<T: FromStr>(&self, name: &'static str, beside: &str) -> Result<T> {
        self.number(name)?
            .ok_or_else(|| Error::setting(name, format!("not set, although {beside} is")))
    }

    pub fn timeout(&self) -> Result<Duration> {
        Ok(self.seconds("GPUCOMM_TIMEOUT")?.unwrap_or(DEFAULT_TIMEOUT))
    }

    pub fn seconds(&self, name: &'static str) -> Result<Option<Duration>> {
        let parse = |text: &str| match text.parse::<f64>() {
            Ok(seconds) if seconds > 0.0 => Ok(Duration::from_secs_f64(
                seconds.min(LONGEST_TIMEOUT.as_secs_f64()),
            )),
            _ => Err(Error::setting(
                name,
                format!("{text:?} is not a positive number of seconds"),
            )),
        };
        self.get(name).map(parse).transpose()
    }

    pub fn checked(&self) -> Result<bool> {
        const NAME: &str = "GPUCOMM_CHECK";
        match self.get(NAME).map(str::to_ascii_lowercase).as_deref() {
            Some("0" | "false" | "no" | "off") => Ok(false),
            None | Some("1" | "true" | "yes" | "on") => Ok(true),
            Some(text) => Err(Error::setting(NAME, format!("{text:?} is neither 1 nor 0"))),
        }
    }
}

impl<K: Into<String>, V: Into<String>> FromIterator<(K, V)> for Environment {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        Self(
            pairs
                .into_iter()
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_is_a_positive_number_of_seconds() {
        let timeout = |text| Environment::from_iter([("GPUCOMM_TIMEOUT", text)]).timeout();
        assert_eq!(timeout("").unwrap(), DEFAULT_TIMEOUT);
        assert_eq!(timeout(" 0.5").unwrap(), Duration::from_millis(500));
        assert_eq!(timeout("inf").unwrap(), LONGEST_TIMEOUT);
        for text in ["0", "-1", "NaN", "3s"] {
            assert!(
                timeout(text)
                    .unwrap_err()
                    .to_string()
                    .starts_with("GPUCOMM_TIMEOUT")
            );
        }
    }

    #[test]
    fn a_misspelt_check_setting_is_not_taken_for_off() {
        let checked = |text| Environment::from_iter([("GPUCOMM_CHECK", text)]).checked();
        assert!(checked("1").unwrap() && !checked("Off").unwrap());
        assert!(checked("ture").is_err());
    }
}
