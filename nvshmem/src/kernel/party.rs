//! A launch as work of the world, or as a team's collective.

use std::sync::atomic::Ordering::Relaxed;

use gpucomm_bootstrap::backend::ForeignGraph;
use gpucomm_kernel::Handle;
use gpucomm_kernel::backend::{Key, Leases, OWNER, Party, Result, Site, Submission};

use crate::runtime::{SIGNALS, Target};
use crate::{Team, World};

#[inline]
fn target<'a>(world: &'a World, site: &Site<'a>) -> Target<'a> {
    Target {
        runtime: &world.runtime,
        stream: site.stream,
        capture: site.graph.as_ref().map(ForeignGraph::id),
    }
}

impl Party for World {
    #[inline]
    fn key(&self) -> Key {
        OWNER
    }

    #[inline]
    fn check(&self, _: &Site<'_>) -> Result<()> {
        Ok(self.runtime.channel.check()?)
    }

    fn allows_slices(&self) -> bool {
        self.runtime.allows_slices.load(Relaxed)
    }

    fn enter_graph(&self, site: &Site<'_>, _: &ForeignGraph) -> Result<()> {
        Ok(self.runtime.enter_graph(target(self, site))?)
    }

    fn submit(&self, site: &Site<'_>, _: bool, launch: &mut Submission<'_, '_>) -> Result<()> {
        Party::check(self, site)?;
        Ok(target(self, site).enqueue(
            SIGNALS,
            #[inline(always)]
            |_| Ok(launch.proceed(site)?),
        )?)
    }
}

impl Party for Team {
    #[inline]
    fn key(&self) -> Key {
        OWNER
    }

    #[inline]
    fn check(&self, site: &Site<'_>) -> Result<()> {
        Party::check(&self.world, site)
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
        is_collective: bool,
        launch: &mut Submission<'_, '_>,
    ) -> Result<()> {
        if !is_collective {
            return self.world.submit(site, false, launch);
        }
        Party::check(self, site)?;
        Ok(self.state.submit_broadcast(
            site.operation,
            target(&self.world, site),
            #[inline(always)]
            |_| Ok(launch.proceed(site)?),
        )?)
    }
}

impl Handle for Team {
    #[inline]
    fn bytes(&self) -> &[u8] {
        let handle = &self.state.handle;
        // SAFETY: an integer has no padding.
        unsafe {
            std::slice::from_raw_parts(std::ptr::from_ref(handle).cast(), size_of_val(handle))
        }
    }

    #[inline]
    fn party(&self) -> &dyn Party {
        &self.world
    }

    fn lend<'a>(&'a self, site: &Site<'a>, _: &mut Leases<'a>) -> Result<()> {
        // A team is destroyed only once the GPU has drained.
        (site.graph.iter()).try_for_each(|graph| graph.keep(self.clone()))?;
        Ok(())
    }
}
