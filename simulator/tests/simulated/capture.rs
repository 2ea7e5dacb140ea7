//! Stream capture and graphs.

use std::sync::Arc;

use cudarc::driver::sys::CUresult::{self, *};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaGraph, CudaStream, DriverError};
use gpucomm_testing::{Job, simulate};

use crate::c;

pub fn begin(stream: &CudaStream) -> Result<(), DriverError> {
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
}

pub fn end(stream: &Arc<CudaStream>) -> Result<Option<CudaGraph>, DriverError> {
    stream.end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)
}

pub fn untracked_streams(job: &Job) -> anyhow::Result<[Arc<CudaStream>; 2]> {
    let context = job.device()?;
    c!(context.disable_event_tracking());
    Ok([context.new_stream()?, context.new_stream()?])
}

fn status<T>(result: Result<T, DriverError>) -> CUresult {
    result.map_or_else(|error| error.0, |_| CUDA_SUCCESS)
}

#[test]
fn a_graph_runs_at_each_launch_and_not_at_capture() {
    simulate(1, |job| {
        let [main, side] = untracked_streams(job)?;
        let (mut input, mut output) = (main.clone_htod(&[1])?, main.clone_htod(&[0])?);
        begin(&main)?;
        let scratch = main.clone_dtod(&input)?;
        side.join(&main)?;
        side.memcpy_dtod(&scratch, &mut output)?;
        main.join(&side)?;
        drop(scratch);
        let graph = end(&main)?.unwrap();
        assert_eq!(main.clone_dtoh(&output)?, [0]);
        for value in [5, 6] {
            main.memcpy_htod(&[value], &mut input)?;
            graph.launch()?;
            assert_eq!(main.clone_dtoh(&output)?, [value]);
        }
        Ok(())
    });
}

#[test]
fn what_cuda_forbids_in_a_capture_spoils_it() {
    simulate(1, |job| {
        let [main, side] = untracked_streams(job)?;
        let mut value = main.clone_htod(&[1])?;

        begin(&main)?;
        assert_eq!(
            status(main.synchronize()),
            CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
        );
        assert_eq!(status(end(&main)), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);

        begin(&main)?;
        assert_eq!(
            status(main.join(&side)),
            CUDA_ERROR_STREAM_CAPTURE_ISOLATION
        );
        assert_eq!(status(end(&main)), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);

        begin(&main)?;
        side.join(&main)?;
        side.memset_zeros(&mut value)?;
        assert_eq!(status(end(&main)), CUDA_ERROR_STREAM_CAPTURE_UNJOINED);

        assert_eq!(main.clone_dtoh(&value)?, [1]);
        Ok(())
    });
}
