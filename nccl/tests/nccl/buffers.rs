//! Buffers stay alive and in order, whoever else uses them and whatever is refused.

use nccl::{Shared, Sum};

use crate::{assert_error, connect, late, pause, put_error_aside};

#[test]
fn no_use_of_ours_hides_an_earlier_reader_from_the_free() {
    for second in [
        "slice",
        "register",
        "operation",
        "side operation",
        "copy",
        "view",
        "plain",
    ] {
        late(1).run(|job| {
            let (comm, mut sums) = connect(job)?;
            let (home, context) = (comm.stream(), job.device()?);
            let (reader, side) = (context.new_stream()?, context.new_stream()?);
            let (plain, shared) = (
                home.clone_htod(&[7f32; 8])?,
                Shared::new(home.clone_htod(&[7f32; 8])?),
            );
            let mut out = reader.alloc_zeros::<f32>(8)?;
            context.synchronize()?;
            match second {
                "plain" => reader.memcpy_dtod(&plain, &mut out)?,
                _ => reader.memcpy_dtod(&shared, &mut out)?,
            }
            match second {
                "slice" => drop(shared.slice(..1)?),
                "register" => comm.register(&shared)?.deregister()?,
                "operation" => comm.all_reduce(&shared, &mut sums, Sum)?,
                "side operation" => comm
                    .with_stream(&side)?
                    .all_reduce(&shared, &mut sums, Sum)?,
                "copy" => side.memcpy_dtod(&shared, &mut sums)?,
                "view" => side.memcpy_dtod(&shared.as_view(), &mut sums)?,
                _ => comm.all_reduce(&plain, &mut sums, Sum)?,
            }
            drop((plain, shared));
            home.synchronize()?;
            assert_eq!(reader.clone_dtoh(&out)?, [7.0; 8]);
            Ok(())
        });
    }
}

#[test]
fn a_refused_call_leaves_the_last_writers_event() {
    late(1).run(|job| {
        let (comm, mut values) = connect(job)?;
        let side = comm.with_stream(&job.device()?.new_stream()?)?;
        side.all_reduce_in_place(&mut values, Sum)?;
        put_error_aside(comm.stream().context());
        assert_error(
            comm.all_reduce_in_place(&mut values, Sum),
            &["CUDA_ERROR_INVALID_VALUE"],
        );
        drop(values);
        comm.stream().synchronize()?;
        Ok(side.synchronize()?)
    });
}

#[test]
fn a_refused_call_does_not_tie_its_buffers_to_its_stream() {
    late(2).run(|job| {
        let (comm, mut values) = connect(job)?;
        let side = comm.with_stream(&job.device()?.new_stream()?)?;
        let mut inbox = side.stream().alloc_zeros::<f32>(8)?;
        if job.rank() == 1 {
            comm.send(&values, 0)?;
            job.barrier()?;
            return Ok(comm.send(&values, 0)?);
        }
        side.recv(&mut inbox, 1)?;
        side.recv(&mut inbox, 1)?;
        let short = comm.stream().alloc_zeros::<f32>(4)?;
        assert_error(
            side.all_reduce(&short, &mut values, Sum),
            &["give it exactly 4"],
        );
        assert_eq!(comm.stream().clone_dtoh(&values)?, [1.0; 8]);
        job.barrier()?;
        Ok(side.synchronize()?)
    });
}

#[test]
fn a_replay_is_ordered_against_other_streams_as_the_eager_call_is() {
    late(2).run(|job| {
        let (comm, values) = connect(job)?;
        let copies = job.device()?.new_stream()?;
        let (mut src, mut dst) = (Shared::new(values.clone()), Shared::new(values));
        let mut graph = comm.capture(|it| it.step(|it| it.all_reduce(&src, &mut dst, Sum)))?;
        let nines = copies.clone_htod(&[9f32; 8])?;
        copies.memcpy_dtod(&nines, &mut src)?;
        graph.launch()?;
        comm.synchronize()?;
        assert_eq!(comm.stream().clone_dtoh(&dst)?, [18.0; 8]);

        comm.stream().memset_zeros(&mut src)?;
        drop(src);
        graph.launch()?;
        assert_eq!(copies.clone_dtoh(&dst)?, [0.0; 8]);
        Ok(())
    });
}

#[test]
fn a_buffer_stays_registered_on_every_rank_while_an_operation_can_name_it() {
    let simulation = late(2).env("GPUCOMM_SIM_FAULT", "ncclCommDeregister=exit");
    simulation
        .expect_failure("ncclCommDeregister")
        .expect_output("both have summed")
        .run(|job| {
            let (comm, _) = connect(job)?;
            let mut buffer = comm.alloc::<f32>(1024)?;
            let registration = comm.register(&buffer)?;
            comm.synchronize()?;
            pause(200 * job.rank() as u64);
            drop(registration);
            comm.synchronize()?;
            comm.all_reduce_in_place(&mut buffer, Sum)?;
            comm.synchronize()?;
            job.barrier()?;
            println!("both have summed");
            drop(buffer);
            comm.synchronize()?;
            std::process::abort()
        });
}

#[test]
fn a_buffer_that_two_communicators_have_registered_is_freed_once_the_program_drops_it() {
    late(1).run(|job| {
        let ((first, _), (second, _), context) = (connect(job)?, connect(job)?, job.device()?);
        let free = context.mem_get_info()?.0;
        let buffer = first.alloc::<u8>(8 << 20)?;
        drop((first.register(&buffer)?, second.register(&buffer)?));
        drop(buffer);
        first.synchronize()?;
        assert!(context.mem_get_info()?.0 < free);
        second.synchronize()?;
        assert!(context.mem_get_info()?.0 >= free);
        Ok(())
    });
}
