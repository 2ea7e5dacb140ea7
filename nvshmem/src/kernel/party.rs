//! A launch as work of the world, or as a team's collective.

use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::CudaStream;
use gpucomm_bootstrap::backend::{ForeignGraph, Operation};
use gpucomm_buffer::Lease;
use gpucomm_kernel::Handle;
use gpucomm_kernel::backend::{Party, Result, Site};

use crate::runtime::{SIGNALS, Target};
use crate::{Team, World};

/// The library's lock comes after those of NCCL's communicators.
const KEY: (usize, usize) = (usize::MAX, 0);

#[inline]
fn target<'a>(world: &'a World, site: &Site<'a>) -> Target<'a> {
    Target {
        runtime: &world.runtime,
        stream: site.stream,
        capture: site.graph.as_ref().map(ForeignGraph::id),
    }
}

impl Party for World {
    fn key(&self) -> (usize, usize) {
        KEY
    }

    fn check(&self, _: &'static str, stream: &CudaStream) -> Result<()> {
        self.runtime.channel.check()?;
        Ok(self.runtime.check_stream(stream)?)
    }

    fn allows_slices(&self) -> bool {
        self.runtime.allows_slices.load(Relaxed)
    }

    fn enter_graph(&self, site: &Site<'_>, _: &ForeignGraph) -> Result<()> {
        Ok(self.runtime.enter_graph(target(self, site))?)
    }

    fn submit(
        &self,
        site: &Site<'_>,
        _: Option<Operation>,
        launch: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        Ok(target(self, site).enqueue(SIGNALS, |_| Ok(launch()?))?)
    }
}

impl Party for Team {
    fn key(&self) -> (usize, usize) {
        KEY
    }

    fn check(&self, kernel: &'static str, stream: &CudaStream) -> Result<()> {
        Party::check(&self.world, kernel, stream)
    }

    fn allows_slices(&self) -> bool {
        self.world.allows_slices()
    }

    fn enter_graph(&self, site: &Site<'_>, graph: &ForeignGraph) -> Result<()> {
        self.world.enter_graph(site, graph)?;
        Ok(graph.keep(self.clone())?)
    }

    fn submit(
        &self,
        site: &Site<'_>,
        operation: Option<Operation>,
        launch: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        let Some(operation) = operation else {
            return self.world.submit(site, None, launch);
        };
        let target = target(&self.world, site);
        Ok((self.state).submit_broadcast(operation, target, |_| Ok(launch()?))?)
    }
}

impl Handle for Team {
    fn bytes(&self) -> &[u8] {
        let handle = &self.state.handle;
        // SAFETY: an integer has no padding.
        unsafe {
            std::slice::from_raw_parts(std::ptr::from_ref(handle).cast(), size_of_val(handle))
        }
    }

    fn party(&self) -> &dyn Party {
        &self.world
    }

    fn lend<'a>(&'a self, site: &Site<'a>) -> Result<Option<Lease<'a>>> {
        // A team is destroyed only once the GPU has drained.
        (site.graph.iter()).try_for_each(|graph| graph.keep(self.clone()))?;
        Ok(None)
    }
}
