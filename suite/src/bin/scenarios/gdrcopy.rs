//! GDRCopy: copies and flags over its own memory and over NVSHMEM's.

use std::sync::Arc;
use std::time::Duration;

use ::gdrcopy::{Element, Error, Gdr, MapOptions, Word, alloc};
use ::nvshmem::{F8E4M3, F8E5M2, World, bf16, f16};
use anyhow::{Result, ensure};
use cudarc::driver::CudaStream;
use gpucomm_bootstrap::Job;

use crate::harness::{
    SIZES, Suite, expect_equal, expect_error, is_simulated, on_all_ranks, require, skip,
};

const PATIENCE: Duration = Duration::from_secs(30);

pub fn run(suite: &mut Suite) -> Result<()> {
    let job = suite.job().clone();
    let stream = job.device()?.new_stream()?;
    let opened = Gdr::open();
    let everywhere = on_all_ranks(&job, opened.is_ok())?;
    let gdr = match opened {
        Ok(gdr) if everywhere => gdr,
        Ok(_) => return skip("another rank cannot open GDRCopy"),
        Err(error @ (Error::Library(_) | Error::Open { .. })) if !is_simulated() => {
            return skip(error.to_string().lines().next().unwrap_or_default());
        }
        Err(error) => return Err(error.into()),
    };

    macro_rules! copies_of {
        ($($type:ty: $from_u8:expr,)*) => {$(
            for len in SIZES {
                let name = format!("copy/{}/{len}", <$type>::TYPE);
                suite.scenario(name, || copies::<$type>(&gdr, &stream, len, $from_u8));
            }
        )*};
    }
    copies_of! {
        i8: u8::cast_signed, u8: u8::from, i16: i16::from, u16: u16::from, i32: i32::from,
        u32: u32::from, i64: i64::from, u64: u64::from, f32: f32::from, f64: f64::from,
        f16: f16::from, bf16: bf16::from, F8E4M3: F8E4M3::from_bits, F8E5M2: F8E5M2::from_bits,
    }
    suite.scenario("out_of_range", || out_of_range(&gdr, &stream));
    suite.scenario("flag/u32", || flag(&gdr, &stream, u32::MAX - 1));
    suite.scenario("flag/u64", || flag(&gdr, &stream, u64::MAX - 1));
    suite.scenario("options", || options(&gdr, &stream));
    suite.scenario("symmetric", || symmetric(&gdr, &job, &stream));
    Ok(())
}

/// Both directions, at an odd offset of a mapping that starts at an odd offset.
fn copies<T: Element>(
    gdr: &Gdr,
    stream: &Arc<CudaStream>,
    len: usize,
    from_u8: fn(u8) -> T,
) -> Result<()> {
    let values = |seed: usize| {
        (0..len)
            .map(|i| from_u8((1 + (i + seed) % 101) as u8))
            .collect::<Vec<_>>()
    };
    let whole = alloc::<T>(len + 6, stream)?;
    let mapping = gdr.map(&whole.slice(3..len + 5)?)?;
    let zero = T::default();

    mapping.write(1, &values(0))?;
    expect_equal(
        &stream.clone_dtoh(&whole)?,
        &[&[zero; 4], &values(0)[..], &[zero; 2]].concat(),
    )?;

    stream.memcpy_htod(&values(7), &mut whole.slice(4..len + 4)?)?;
    stream.synchronize()?;
    let mut read = vec![zero; len];
    mapping.read(1, &mut read)?;
    expect_equal(&read, &values(7))?;
    expect_equal(&mapping.to_vec()?, &[&[zero], &read[..], &[zero]].concat())
}

fn out_of_range(gdr: &Gdr, stream: &Arc<CudaStream>) -> Result<()> {
    let whole = alloc::<u32>(8, stream)?;
    let mapping = gdr.map(&whole.slice(..4)?)?;
    for (start, count) in [(0, 5), (4, 1), (5, 0), (usize::MAX, 2)] {
        expect_error(mapping.write(start, &vec![1; count]), "does not fit")?;
        expect_error(mapping.read(start, &mut vec![1; count]), "does not fit")?;
    }
    expect_error(mapping.flag(4), "does not fit")?;
    expect_equal(&stream.clone_dtoh(&whole)?, &[0; 8])
}

fn flag<T: Word>(gdr: &Gdr, stream: &Arc<CudaStream>, raised: T) -> Result<()> {
    let (words, lowered) = (alloc::<T>(3, stream)?, T::default());
    let flag = gdr.map(&words)?.flag(1)?;
    expect_error(
        flag.wait_until(Duration::from_millis(2), |value| value == raised),
        "still 0",
    )?;

    flag.store(raised)?;
    expect_equal(&stream.clone_dtoh(&words)?, &[lowered, raised, lowered])?;
    stream.memset_zeros(&mut words.slice(1..2)?)?;
    expect_equal(
        &[flag.wait_until(PATIENCE, |value| value == lowered)?],
        &[lowered],
    )
}

fn options(gdr: &Gdr, stream: &Arc<CudaStream>) -> Result<()> {
    require(gdr.can_force_pcie()?, "these drivers cannot force PCIe")?;
    let words = alloc::<u32>(1, stream)?;
    let options = MapOptions::new().force_pcie();
    let usual = gdr.map_with(&words, options)?.caching();
    let mapping = gdr.map_with(&words, options.caching(usual))?;
    ensure!(
        mapping.caching() == usual,
        "got {:?}, asked for {usual:?}",
        mapping.caching()
    );
    mapping.write(0, &[5])?;
    expect_equal(&stream.clone_dtoh(&words)?, &[5])
}

/// The CPU sees a peer's put arrive, and waits for no stream.
fn symmetric(gdr: &Gdr, job: &Job, stream: &Arc<CudaStream>) -> Result<()> {
    let world = World::init(job)?;
    let (me, n) = (world.my_pe(), world.n_pes());
    let inbox = world.alloc::<u64>(2)?;
    let flag = gdr.map(&inbox)?.flag(1)?;
    inbox.put_value(1, me as u64 + 1, (me + 1) % n, stream)?;
    let got = flag.wait_until(PATIENCE, |value| value != 0)?;
    expect_equal(&[got], &[((me + n - 1) % n) as u64 + 1])
}
