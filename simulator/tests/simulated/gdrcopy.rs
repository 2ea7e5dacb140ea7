//! GDRCopy.

use std::ffi::c_void;
use std::ptr;

use anyhow::Result;
use cudarc::driver::result;
use gdrcopy_sys::{GPU_PAGE_SIZE, gdr_mh_t, gdr_t};
use gpucomm_testing::{Simulation, simulate};

use crate::c;

/// Pins a page's worth from `address`. Gives null for the mapping if that fails.
fn pin_and_map(address: u64) -> Result<(gdr_t, gdr_mh_t, *mut c_void)> {
    let library = gdrcopy_sys::load()?;
    let (gdr, mut pin, mut mapping) = (
        c!(library.gdr_open()?()),
        gdr_mh_t::default(),
        ptr::null_mut(),
    );
    assert_eq!(
        c!(library.gdr_pin_buffer()?(
            gdr,
            address,
            GPU_PAGE_SIZE,
            0,
            0,
            &mut pin
        )),
        0
    );
    c!(library.gdr_map()?(gdr, pin, &mut mapping, GPU_PAGE_SIZE));
    Ok((gdr, pin, mapping))
}

#[test]
fn only_an_aligned_pin_maps_and_its_memory_is_poisoned_when_freed() {
    simulate(1, |job| {
        let _context = job.device()?;
        let start = c!(result::malloc_sync(2 * GPU_PAGE_SIZE))?;
        let aligned = start.next_multiple_of(GPU_PAGE_SIZE as u64);
        assert!(pin_and_map(start)?.2.is_null());

        let byte = pin_and_map(aligned)?.2.cast::<u8>();
        c!(result::memcpy_htod_sync(aligned, &[7_u8]))?;
        assert_eq!(c!(byte.read_volatile()), 7);
        c!(result::free_sync(start))?;
        assert_eq!(c!(byte.read_volatile()), 0xff);
        Ok(())
    });
}

#[test]
fn unpinning_before_unmapping_aborts() {
    Simulation::new(1)
        .expect_failure("the order of release")
        .run(|job| {
            let _context = job.device()?;
            let start = c!(result::malloc_sync(2 * GPU_PAGE_SIZE))?;
            let (gdr, pin, _) = pin_and_map(start.next_multiple_of(GPU_PAGE_SIZE as u64))?;
            c!(gdrcopy_sys::load()?.gdr_unpin_buffer()?(gdr, pin));
            Ok(())
        });
}

#[test]
fn asking_for_the_module_version_without_a_module_aborts() {
    let simulation = Simulation::new(1).env("GPUCOMM_SIM_GDRCOPY_MODE", "dma-buf");
    simulation.expect_failure("fails an assertion").run(|_| {
        let library = gdrcopy_sys::load()?;
        c!(library.gdr_driver_get_version()?(
            library.gdr_open()?(),
            &mut 0,
            &mut 0
        ));
        Ok(())
    });
}
