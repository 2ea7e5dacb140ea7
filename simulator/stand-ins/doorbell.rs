//! One counter that all simulated processes share, so that a waiting rank sleeps and does not spin.

use std::fs::File;
use std::io;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use crate::ffi::say;
use crate::os::{self, Pages};
use crate::settings::SETTINGS;

/// A store through a GDRCopy mapping or to pinned memory rings no bell, so sleepers look again this often.
const LONGEST_SLEEP: Duration = Duration::from_millis(5);

fn word() -> &'static AtomicU32 {
    static PAGE: LazyLock<Pages> = LazyLock::new(|| {
        map().unwrap_or_else(|error| {
            say(format_args!(
                "cannot use {}: {error}",
                SETTINGS.dir.display()
            ));
            os::_exit(2)
        })
    });
    // SAFETY: the page is aligned, never unmapped, and only ever accessed atomically.
    unsafe { AtomicU32::from_ptr(PAGE.start().cast()) }
}

fn map() -> io::Result<Pages> {
    let file = File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .open(SETTINGS.dir.join("doorbell"))?;
    file.set_len(size_of::<u32>() as u64)?;
    Pages::shared(&file, size_of::<u32>())
}

/// How often the bell has rung.
pub fn rings() -> u32 {
    word().load(Ordering::SeqCst)
}

/// Announces a change that another thread or process may be waiting for.
pub fn ring() {
    word().fetch_add(1, Ordering::SeqCst);
    os::futex_wake_all(word());
}

/// Blocks until `attempt` gives a value.
pub fn wait_for<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    loop {
        let before = rings();
        if let Some(value) = attempt() {
            return value;
        }
        os::futex_wait(word(), before, LONGEST_SLEEP);
    }
}
