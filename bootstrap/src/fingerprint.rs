//! A hash that every rank computes alike.

use std::hash::Hasher;

/// FNV-1a, because the standard hasher may differ between the builds of two ranks.
pub fn fingerprint(words: impl Iterator<Item = u64>) -> u64 {
    let mut hasher = fnv::FnvHasher::default();
    words.for_each(|word| hasher.write(&word.to_le_bytes()));
    hasher.finish()
}
