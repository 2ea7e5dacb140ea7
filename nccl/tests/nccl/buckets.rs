//! What a round of buckets sums when the program skips a tensor, or a call is refused.

use nccl::{Buckets, Communicator, Sum};

use crate::{assert_error, connect, late};

fn first_elements(comm: &Communicator, buckets: &Buckets<f32>) -> anyhow::Result<[f32; 2]> {
    let first = |index| anyhow::Ok(comm.stream().clone_dtoh(&buckets.tensor(index)?)?[0]);
    Ok([first(0)?, first(1)?])
}

#[test]
fn a_refused_call_can_be_tried_again() {
    late(2).run(|job| {
        let (comm, ones) = connect(job)?;
        let (stream, mut buckets) = (
            comm.stream(),
            Buckets::with_bucket_size(&comm, &[8, 8], Sum, 1)?,
        );
        for index in 0..2 {
            stream.memcpy_dtod(&ones, &mut buckets.tensor(index)?)?;
        }
        comm.suspend()?;
        assert_error(buckets.ready(0), &["suspended"]);
        comm.resume()?;
        buckets.ready(0)?;
        comm.suspend()?;
        assert_error(buckets.finish(), &["suspended"]);
        comm.resume()?;
        buckets.finish()?;
        assert_eq!(first_elements(&comm, &buckets)?, [2.0, 2.0]);
        Ok(())
    });
}

#[test]
fn a_tensor_that_a_rank_does_not_pack_counts_as_zeros_there() {
    late(2).run(|job| {
        let (comm, ones) = connect(job)?;
        let mut buckets = Buckets::new(&comm, &[8, 8], Sum)?;
        for (packers, sums) in [
            ([2, 2], [2.0, 2.0]),
            ([0, 1], [0.0, 1.0]),
            ([2, 1], [2.0, 1.0]),
        ] {
            for index in (0..2).filter(|&index| job.rank() < packers[index]) {
                buckets.pack(index, &ones)?;
            }
            buckets.finish()?;
            assert_eq!(first_elements(&comm, &buckets)?, sums);
        }
        Ok(())
    });
}

#[test]
fn a_view_that_is_filled_needs_no_ready_and_one_that_is_skipped_is_named() {
    late(2).run(|job| {
        let (comm, ones) = connect(job)?;
        let mut buckets = Buckets::new(&comm, &[8, 8], Sum)?;
        let mut views = [buckets.tensor(0)?, buckets.tensor(1)?];
        for _ in 0..2 {
            views
                .iter_mut()
                .try_for_each(|view| comm.stream().memcpy_dtod(&ones, view))?;
            buckets.finish()?;
            assert_eq!(first_elements(&comm, &buckets)?, [2.0, 2.0]);
        }
        comm.stream().memcpy_dtod(&ones, &mut views[0])?;
        assert_error(
            buckets.finish(),
            &["tensor 1 was filled in an earlier round"],
        );
        comm.stream().memset_zeros(&mut views[1])?;
        buckets.finish()?;
        assert_eq!(first_elements(&comm, &buckets)?, [2.0, 0.0]);
        Ok(())
    });
}

#[test]
fn a_view_that_is_filled_through_a_kept_address_is_summed() {
    use cudarc::driver::{DevicePtrMut, result};
    late(2).run(|job| {
        let (comm, _) = connect(job)?;
        let (stream, mut buckets) = (comm.stream(), Buckets::<u8>::new(&comm, &[8], Sum)?);
        let mut view = buckets.tensor(0)?;
        let address = view.device_ptr_mut(stream).0;
        for value in 1..4 {
            // SAFETY: the view holds 8 bytes at that address.
            unsafe { result::memset_d8_async(address, value, 8, stream.cu_stream()) }?;
            buckets.finish()?;
            assert_eq!(stream.clone_dtoh(&view)?, [2 * value; 8]);
        }
        Ok(())
    });
}

#[test]
fn a_tensor_is_unpacked_only_between_rounds() {
    late(2).run(|job| {
        let (comm, ones) = connect(job)?;
        let mut buckets = Buckets::new(&comm, &[8, 8], Sum)?;
        let mut sum = comm.stream().alloc_zeros::<f32>(8)?;
        assert_error(buckets.unpack(1, &mut sum), &["tensor 1", "`finish`"]);
        for _ in 0..2 {
            for index in 0..2 {
                buckets.pack(index, &ones)?;
                assert_error(buckets.unpack(1, &mut sum), &["tensor 1", "`finish`"]);
            }
            buckets.finish()?;
            buckets.unpack(1, &mut sum)?;
            assert_eq!(comm.stream().clone_dtoh(&sum)?, [2.0; 8]);
        }
        Ok(())
    });
}

#[test]
fn a_tensor_cannot_be_used_while_it_is_reduced() {
    late(2).run(|job| {
        let (comm, ones) = connect(job)?;
        let (stream, mut buckets) = (comm.stream(), Buckets::new(&comm, &[8, 8], Sum)?);
        let (mut view, mut copy) = (buckets.tensor(0)?, ones.clone());
        buckets.pack(0, &ones)?;
        assert_error(buckets.tensor(0), &["being reduced", "`finish`"]);
        assert_error(comm.all_reduce(&view, &mut copy, Sum), &["being reduced"]);
        assert!(stream.clone_dtoh(&view).is_err());
        assert!(stream.clone_dtoh(&view.as_view()).is_err());
        assert!(stream.memcpy_dtod(&ones, &mut view).is_err());

        buckets.finish()?;
        let other = stream.context().new_stream()?;
        assert_eq!(other.clone_dtoh(&view)?, [2.0; 8]);
        comm.abort();
        assert_error(buckets.tensor(0), &["aborted"]);
        Ok(())
    });
}
