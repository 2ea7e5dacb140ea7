//! Streams and memory.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{ptr, thread};

use cudarc::driver::result::{self, stream::launch_host_function};
use cudarc::driver::sys::{self, CUevent_flags, CUresult};
use cudarc::driver::{DevicePtr, DriverError};
use gpucomm_testing::{Simulation, simulate};

use crate::{c, frozen};

#[test]
fn new_memory_is_poisoned() {
    simulate(1, |job| {
        let stream = job.device()?.default_stream();
        let fresh = c!(stream.alloc::<f32>(3))?;
        assert!(
            stream
                .clone_dtoh(&fresh)?
                .iter()
                .all(|value| value.is_nan())
        );
        Ok(())
    });
}

#[test]
fn a_reader_that_does_not_wait_for_the_writer_sees_old_data() {
    frozen(1).run(|job| {
        let context = job.device()?;
        c!(context.disable_event_tracking());
        let (writer, reader) = (context.new_stream()?, context.new_stream()?);
        let mut value = reader.clone_htod(&[1])?;
        reader.synchronize()?;
        writer.memcpy_htod(&[2], &mut value)?;
        assert_eq!(reader.clone_dtoh(&value)?, [1]);
        reader.join(&writer)?;
        assert_eq!(reader.clone_dtoh(&value)?, [2]);
        Ok(())
    });
}

#[test]
fn only_the_legacy_stream_is_ordered_against_per_thread_streams() {
    frozen(1).run(|job| {
        let context = job.device()?;
        let (legacy, own) = (context.default_stream(), context.per_thread_stream());
        let mut value = legacy.clone_htod(&[1])?;
        assert_eq!(own.clone_dtoh(&value)?, [1]);
        thread::scope(|scope| {
            scope
                .spawn(|| own.memcpy_htod(&[2], &mut value))
                .join()
                .unwrap()
        })?;
        assert_eq!(own.clone_dtoh(&value)?, [1]);
        assert_eq!(legacy.clone_dtoh(&value)?, [2]);
        Ok(())
    });
}

#[test]
fn a_free_overtakes_work_on_another_stream_unless_it_waits() {
    for guarded in [true, false] {
        let simulation = if guarded {
            frozen(1)
        } else {
            frozen(1).expect_failure("use after free")
        };
        simulation.run(|job| {
            let context = job.device()?;
            c!(context.disable_event_tracking());
            let (user, home) = (context.new_stream()?, context.new_stream()?);
            let mut buffer = home.alloc_zeros::<u8>(16)?;
            user.join(&home)?;
            user.memset_zeros(&mut buffer)?;
            // A free behind the work must not pull it ahead of the other one.
            drop(user.alloc_zeros::<u8>(1)?);
            if guarded {
                home.join(&user)?;
            }
            drop(buffer);
            Ok(user.synchronize()?)
        });
    }
}

#[test]
fn a_copy_one_byte_too_long_is_refused() {
    let message = "out of bounds: 16 bytes at offset 1 of an allocation of 16 bytes";
    Simulation::new(1).expect_output(message).run(|job| {
        let stream = job.device()?.default_stream();
        let buffer = stream.alloc_zeros::<u8>(16)?;
        let address = buffer.device_ptr(&stream).0;
        c!(result::memcpy_htod_sync(address, &[1_u8; 16]))?;
        assert!(c!(result::memcpy_htod_sync(address + 1, &[2_u8; 16])).is_err());
        assert_eq!(stream.clone_dtoh(&buffer)?, [1; 16]);
        Ok(())
    });
}

#[test]
fn a_copy_to_pinned_memory_lands_late_and_polling_finishes_it() {
    frozen(1).run(|job| {
        let context = job.device()?;
        let stream = context.new_stream()?;
        let mut pinned = c!(context.alloc_pinned::<u8>(1))?;
        let host = pinned.as_mut_ptr()?;
        let start = stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT))?;
        stream.memcpy_dtoh(&stream.clone_htod(&[7_u8])?, &mut pinned)?;
        let end = stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT))?;
        assert_eq!((end.is_complete(), c!(host.read_volatile())), (false, 0xff));
        assert_eq!((end.is_complete(), c!(host.read_volatile())), (true, 7));
        assert!(start.elapsed_ms(&end)? > 0.0);
        Ok(())
    });
}

#[test]
fn work_that_nobody_waits_for_still_runs_and_a_host_function_holds_its_stream() {
    static ENTERED: AtomicBool = AtomicBool::new(false);
    static RELEASED: AtomicBool = AtomicBool::new(false);
    fn wait_for(flag: &AtomicBool) {
        while !flag.load(Ordering::SeqCst) {
            thread::sleep(Duration::from_millis(1));
        }
    }
    extern "C" fn hold(_: *mut c_void) {
        ENTERED.store(true, Ordering::SeqCst);
        wait_for(&RELEASED);
    }
    simulate(1, |job| {
        let stream = job.device()?.new_stream()?;
        c!(launch_host_function(
            stream.cu_stream(),
            hold,
            ptr::null_mut()
        ))?;
        wait_for(&ENTERED);
        for _ in 0..3 {
            assert_eq!(
                c!(sys::cuStreamQuery(stream.cu_stream())),
                CUresult::CUDA_ERROR_NOT_READY
            );
        }
        RELEASED.store(true, Ordering::SeqCst);
        Ok(stream.synchronize()?)
    });
}

#[test]
fn memory_runs_out_and_comes_back() {
    frozen(1).env("GPUCOMM_SIM_MEMORY_MB", "3").run(|job| {
        let context = job.device()?;
        let stream = context.default_stream();
        let first = stream.alloc_zeros::<u8>(2 << 20)?;
        assert_eq!(context.mem_get_info()?, (1 << 20, 3 << 20));
        let full = DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY);
        assert_eq!(stream.alloc_zeros::<u8>(2 << 20).err(), Some(full));
        drop(first);
        stream.alloc_zeros::<u8>(2 << 20)?;
        Ok(())
    });
}

#[test]
fn an_unsupported_call_fails_by_name() {
    Simulation::new(1)
        .expect_failure("cuModuleLoadData is not simulated")
        .run(|job| {
            job.device()?;
            c!(result::module::load_data(c"".as_ptr().cast()))?;
            Ok(())
        });
}
