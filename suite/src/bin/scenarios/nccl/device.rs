//! NCCL's device API.

use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, ensure};
use cudarc::driver::CudaStream;
use nccl::{
    Communicator, Config, DeviceCode, DeviceCommunicator, DeviceRequirements, Error, Kernel,
    Module, RawBuffer, Shared, Window, WindowOptions, include_device_code,
};

use super::{Fixture, needs};
use crate::harness::{
    Suite, capture, expect_equal, expect_error, grid, require, require_kernels, skip,
};

const SUM: DeviceCode = include_device_code!("device_all_reduce");
const LEN: usize = 5001;

pub fn run(suite: &mut Suite, f: &Fixture) {
    let mut scenario = |name: &str, run: fn(&Fixture, &Module) -> Result<()>| {
        suite.scenario(format_args!("device/{name}"), || run(f, &load(f)?));
    };
    scenario("properties_teams_and_pointers", queries);
    scenario("handles_outlive_their_drop", dropped);
    scenario("a_graph_keeps_the_handles", graphs);
    scenario("two_communicators_on_two_threads", threads);
    scenario("requirements_must_agree_and_be_met", refusals);
    scenario("kernels_that_differ_are_refused", differing);
    scenario("a_kernel_may_call_both_libraries", both);
}

fn load(f: &Fixture) -> Result<Module> {
    needs(29, 2)?;
    require_kernels(SUM)?;
    let module = match Module::load(&f.comm, SUM) {
        Err(error @ Error::DeviceCode { .. }) => skip(error)?,
        loaded => loaded?,
    };
    let properties = f.comm.device_properties(&module)?;
    let is_one_host = properties.lsa_teams.is_none_or(|teams| teams == 1);
    require(
        properties.has_device_api && is_one_host,
        "needs ranks that share memory",
    )?;
    Ok(module)
}

/// All that one sum takes.
struct Sum {
    comm: Communicator,
    kernel: Kernel,
    device: DeviceCommunicator,
    window: Window<u32>,
}

impl Sum {
    /// Also gives the window's memory, which starts as [`Fixture::ones`].
    fn new(f: &Fixture, comm: &Communicator, module: &Module) -> Result<(Self, Shared<u32>)> {
        let mut values = comm.alloc(LEN)?;
        f.stream.memcpy_dtod(&f.ones(LEN)?, &mut values)?;
        let sum = Self {
            comm: comm.clone(),
            kernel: module.kernel("all_reduce<unsigned int>")?,
            device: comm.device_communicator(module, &DeviceRequirements::new().lsa_barriers(2))?,
            window: comm.window(&mut values, WindowOptions::symmetric())?,
        };
        Ok((sum, values))
    }

    fn launch(&self, stream: &Arc<CudaStream>) -> Result<()> {
        let launch = self.kernel.launch_builder(stream).handle(&self.device);
        let launch = launch.handle(&self.window).value(&LEN);
        // SAFETY: the arguments are those of the kernel, with a barrier for each block.
        Ok(unsafe { launch.launch_collective(&self.comm, grid(2, 128)) }?)
    }
}

/// Has the ranks release what they have dropped.
fn release(f: &Fixture) -> Result<()> {
    let window = f
        .comm
        .window(&mut f.comm.alloc::<u8>(1)?, WindowOptions::symmetric());
    Ok(window?.deregister()?)
}

fn queries(f: &Fixture, module: &Module) -> Result<()> {
    let (Sum { device, window, .. }, _values) = Sum::new(f, &f.comm, module)?;
    let teams = [device.world_team(), device.lsa_team(), device.rail_team()];
    expect_equal(
        &teams.map(|team| (team.size(), team.rank(), team.stride())),
        &[(f.size, f.rank, 1), (f.size, f.rank, 1), (1, 0, f.size)],
    )?;
    expect_error(window.peer_ptr(f.size), "there is no rank")?;
    expect_equal(&[window.multicast_ptr(&device)?], &[None])?;

    let theirs = window.peer_ptr(f.next())?.context("no address")?;
    // SAFETY: the window holds `LEN` elements on each rank, and outlives the operation.
    let (theirs, mut all) = (
        unsafe { RawBuffer::<u32>::new(theirs, 1) },
        f.zeros(f.size)?,
    );
    f.comm.all_gather(&theirs, &mut all)?;
    f.expect(
        &all,
        &Vec::from_iter((1..=f.size).map(|it| (it % f.size) as u32 + 1)),
    )
}

fn dropped(f: &Fixture, module: &Module) -> Result<()> {
    for _ in 0..3 {
        let ((sum, values), side) = (Sum::new(f, &f.comm, module)?, f.stream.fork()?);
        sum.launch(&side)?;
        sum.launch(&f.stream)?;
        drop(sum);
        release(f)?;
        f.expect(&values, &[f.total() * f.size as u32; LEN])?;
    }
    Ok(())
}

fn graphs(f: &Fixture, module: &Module) -> Result<()> {
    let (sum, values) = Sum::new(f, &f.comm, module)?;
    let foreign = capture(&f.stream, || sum.launch(&f.stream))?;
    let mut own = f.comm.capture(|capture| {
        // SAFETY: the launch has the graph keep all that it uses.
        sum.launch(unsafe { capture.stream() })
            .expect("it is captured");
        Ok(())
    })?;
    drop(sum);
    release(f)?;
    foreign.launch()?;
    own.launch()?;
    f.expect(&values, &[f.total() * f.size as u32; LEN])
}

fn threads(f: &Fixture, module: &Module) -> Result<()> {
    let side = f.stream.context().new_stream()?;
    let other = Communicator::connect_with(&f.job, &side, &Config::new().nonblocking(true))?;
    let (first, second) = (Sum::new(f, &f.comm, module)?, Sum::new(f, &other, module)?);
    let run = |(sum, values): &(Sum, Shared<u32>)| {
        (0..3).try_for_each(|_| sum.launch(sum.comm.stream()))?;
        sum.comm.synchronize()?;
        let right = f.total() * (f.size as u32).pow(2);
        expect_equal(&sum.comm.stream().clone_dtoh(values)?, &[right; LEN])
    };
    thread::scope(|scope| {
        let other = scope.spawn(|| run(&second));
        run(&first).and(other.join().expect("it does not panic"))
    })
}

fn refusals(f: &Fixture, module: &Module) -> Result<()> {
    let make = |requirements| f.comm.device_communicator(module, &requirements);
    let (none, properties) = (DeviceRequirements::new, f.comm.device_properties(module)?);
    expect_error(make(none().lsa_barriers(usize::MAX)), "too large")?;
    if f.size > 1 {
        expect_error(make(none().lsa_barriers(f.rank)), "different requirements")?;
    }
    if !properties.has_multimem {
        expect_error(make(none().multimem()), "cannot meet the requirements")?;
    }
    if !properties.has_gin {
        expect_error(
            make(none().gin().gin_signals(1)),
            "cannot meet the requirements",
        )?;
    }
    let plain = Module::load(&f.comm, include_device_code!("plain"))?;
    expect_error(f.comm.device_communicator(&plain, &none()), ".nccl(true)")?;

    let (sum, values) = Sum::new(f, &f.comm, module)?;
    for _ in 0..2 {
        let other = Communicator::connect(&f.job, &f.stream.context().new_stream()?)?;
        let (mut mixed, _values) = Sum::new(f, &other, module)?;
        mixed.launch(other.stream())?;
        other.synchronize()?;
        f.job.barrier()?;
        other.abort();
        mixed.comm = f.comm.clone();
        expect_error(mixed.launch(&f.stream), "aborted")?;
    }
    sum.launch(&f.stream)?;
    f.expect(&values, &[f.total(); LEN])
}

fn differing(f: &Fixture, module: &Module) -> Result<()> {
    f.needs_two_ranks()?;
    let comm = Communicator::connect(&f.job, &f.stream.context().new_stream()?)?;
    let (mut sum, _values) = Sum::new(f, &comm, module)?;
    if f.rank == 0 {
        sum.kernel = module.kernel("all_reduce<float>")?;
    }
    f.job.barrier()?;
    let outcome = sum
        .launch(comm.stream())
        .and_then(|()| Ok(comm.synchronize()?));
    expect_error(outcome, "all_reduce<float>")
}

fn both(f: &Fixture, module: &Module) -> Result<()> {
    let code = include_device_code!("both");
    require_kernels(code)?;
    let world = nvshmem::World::init(&f.job)?;
    let relay = nvshmem::Module::load(&world, code)?.kernel("relay")?;
    let (Sum { device, window, .. }, _values) = Sum::new(f, &f.comm, module)?;
    let (inbox, team) = (world.alloc::<u32>(1)?, world.team());
    let launch = relay
        .launch_builder(&f.stream)
        .handle(&device)
        .handle(&window);
    // SAFETY: the arguments are those of the kernel, which reads and writes one element.
    unsafe {
        launch
            .buffer(&inbox)
            .team(&team)
            .launch_collective(&team, grid(1, 1))
    }?;
    world.barrier_all(&f.stream)?;
    let (got, right) = (
        inbox.to_vec(&f.stream)?,
        (f.rank + 2 * f.size - 2) % f.size + 1,
    );
    ensure!(got == [right as u32], "got {got:?} for {right}");
    Ok(())
}
