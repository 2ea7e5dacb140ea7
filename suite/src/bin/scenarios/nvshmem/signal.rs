//! Signals and waits.

use std::time::Duration;

use anyhow::Result;
use nvshmem::{Compare, SignalOp, Waitable};

use super::Fixture;
use super::sample::{Sample, data};
use crate::harness::{SIZES, Suite, expect_equal, for_types};

/// Each comparison with a value, a word that fails it, and a word that meets it.
const COMPARISONS: [(Compare, u8, u8, u8); 6] = [
    (Compare::Eq, 5, 6, 5),
    (Compare::Ne, 5, 5, 4),
    (Compare::Gt, 5, 5, 6),
    (Compare::Ge, 5, 4, 5),
    (Compare::Lt, 5, 5, 4),
    (Compare::Le, 5, 6, 5),
];

pub fn run(suite: &mut Suite, f: &Fixture) {
    let (world, stream) = (&f.world, &f.stream);
    for_types!(all: put_signal(suite, f));
    for_types!(waits(suite, f): i16, u16, i32, u32, i64, u64);

    suite.scenario("signal/set and add", || {
        let words = world.alloc::<u64>(3)?;
        words
            .signal(0)?
            .update(SignalOp::Set(u64::MAX - f.me as u64), f.next, stream)?;
        for pe in 0..f.n {
            words
                .signal(2)?
                .update(SignalOp::Add(f.me as u64 + 1), pe, stream)?;
        }
        f.barrier()?;
        let fetched = [0, 1, 2].map(|index| words.signal(index)?.fetch(stream));
        let sum = (f.n * (f.n + 1) / 2) as u64;
        expect_equal(
            &fetched.into_iter().collect::<Result<Vec<_>, _>>()?,
            &[u64::MAX - f.previous as u64, 0, sum],
        )
    });

    for (compare, value, before, after) in COMPARISONS {
        suite.scenario(format_args!("signal/wait_until/{compare:?}"), || {
            f.need_mps()?;
            let word = world.alloc::<u64>(1)?;
            word.copy_from_host(&[before.into()], stream)?;
            let signal = word.signal(0)?;
            late_write(f, || {
                signal.update(SignalOp::Set(after.into()), f.n - 1, stream)
            })?;
            if f.me == f.n - 1 {
                signal.wait_until(compare, value.into(), stream)?;
                expect_equal(&[signal.fetch(stream)?], &[after.into()])?;
            }
            Ok(())
        });
    }
}

/// PE 0 writes late enough that a wait which ends at once would see the old value.
fn late_write(f: &Fixture, write: impl FnOnce() -> nvshmem::Result<()>) -> Result<()> {
    f.barrier()?;
    f.world.synchronize(&f.stream)?;
    if f.me == 0 {
        std::thread::sleep(Duration::from_millis(5));
        write()?;
        f.world.synchronize(&f.stream)?;
    }
    Ok(())
}

fn put_signal<T: Sample>(suite: &mut Suite, f: &Fixture) {
    for len in SIZES {
        for (name, is_blocking) in [("put_signal", true), ("put_signal_nbi", false)] {
            suite.scenario(format_args!("signal/{name}/{}/{len}", T::TYPE), || {
                let (source, target) = (f.source::<T>(len)?, f.target(len)?);
                let signal = f.world.alloc::<u64>(1)?.signal(0)?;
                let (inbox, stream) = (&target.buffer, &f.stream);
                if is_blocking {
                    inbox.put_signal(&source, &signal, SignalOp::Set(3), f.next, stream)?;
                } else {
                    inbox.put_signal_nbi(&source, &signal, SignalOp::Add(3), f.next, stream)?;
                    f.world.quiet(stream)?;
                }
                if f.world.is_limited() {
                    f.barrier()?;
                } else {
                    signal.wait_until(Compare::Eq, 3, stream)?;
                }
                target.expect(&data(f.previous, 0..len))?;
                expect_equal(&[signal.fetch(stream)?], &[3])
            });
        }
    }
}

fn waits<T: Waitable + From<u8>>(suite: &mut Suite, f: &Fixture) {
    let (world, stream, last) = (&f.world, &f.stream, f.n - 1);
    let sizes = SIZES.into_iter().map(|len| (COMPARISONS[0], len));
    for ((compare, value, before, after), len) in
        sizes.chain(COMPARISONS[1..].iter().map(|&c| (c, 3)))
    {
        for name in ["wait_until", "wait_until_each"] {
            suite.scenario(
                format_args!("signal/{name}/{}/{compare:?}/{len}", T::TYPE),
                || {
                    f.need_mps()?;
                    // With a value for each element, shift them all differently.
                    let shift = |index: usize| {
                        if name == "wait_until" {
                            0
                        } else {
                            (index % 100) as u8
                        }
                    };
                    let filled = |base: u8| {
                        (0..len)
                            .map(|index| T::from(base + shift(index)))
                            .collect::<Vec<_>>()
                    };
                    let (words, wanted) = (world.alloc::<T>(len)?, filled(after));
                    // Only the last element holds the wait back.
                    let mut start = wanted.clone();
                    start
                        .last_mut()
                        .into_iter()
                        .for_each(|word| *word = T::from(before + shift(len - 1)));
                    words.copy_from_host(&start, stream)?;
                    let values = world.alloc::<T>(len)?;
                    values.copy_from_host(&filled(value), stream)?;

                    late_write(f, || {
                        wanted
                            .last()
                            .map_or(Ok(()), |&word| words.put_value(len - 1, word, last, stream))
                    })?;
                    if f.me == last {
                        match name {
                            "wait_until" => words.wait_until(compare, value.into(), stream)?,
                            _ => words.wait_until_each(compare, &values, stream)?,
                        }
                        expect_equal(&words.to_vec(stream)?, &wanted)?;
                    }
                    Ok(())
                },
            );
        }
    }
}
