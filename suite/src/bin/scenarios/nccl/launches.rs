//! Finding kernels, their arguments, and the kinds of launch. Both libraries share that code.

use std::thread;

use anyhow::Result;
use cudarc::driver::{DevicePtr, LaunchConfig};
use nccl::{DeviceCode, Module, Shared, include_device_code};

use super::Fixture;
use crate::harness::{Suite, capture, expect_equal, expect_error, grid, require, require_kernels};

const PLAIN: DeviceCode = include_device_code!("plain");

pub fn run(suite: &mut Suite, f: &Fixture) {
    let mut scenario = |name: &str, run: fn(&Fixture, Module) -> Result<()>| {
        suite.scenario(format_args!("launches/{name}"), || {
            require_kernels(PLAIN)?;
            run(f, Module::load(&f.comm, PLAIN)?)
        });
    };
    scenario("kernels_have_their_names_from_the_source", names);
    scenario("wrong_arguments_and_shapes_are_refused", refusals);
    scenario("a_struct_is_passed_by_value", structure);
    scenario(
        "the_largest_cooperative_grid_runs_on_all_ranks",
        cooperative,
    );
    scenario("shared_memory_may_be_large", shared_memory);
    scenario("blocks_run_in_clusters", clusters);
    scenario("a_dependent_kernel_starts_early", programmatic);
    scenario("a_graph_keeps_the_module_and_the_buffers", graph);
    scenario("code_for_nvshmem_is_refused", |f, _| {
        let ring = include_device_code!("ring");
        require_kernels(ring)?;
        expect_error(Module::load(&f.comm, ring), "nvshmem::Module")
    });
}

fn needs_hopper(f: &Fixture) -> Result<()> {
    let (major, _) = f.stream.context().compute_capability()?;
    require(major >= 9, "needs Hopper")
}

/// Each on a thread and a stream of its own.
fn names(f: &Fixture, module: Module) -> Result<()> {
    let fill = |name: &str, value: u32| -> Result<()> {
        let (kernel, stream) = (module.kernel(name)?, f.stream.context().new_stream()?);
        let mut out = f.zeros::<u32>(3)?;
        // SAFETY: the kernel writes an element for each block.
        unsafe {
            kernel
                .launch_builder(&stream)
                .buffer_mut(&mut out)
                .launch(grid(3, 1))
        }?;
        expect_equal(&f.stream.clone_dtoh(&out)?, &[value; 3])
    };
    thread::scope(|scope| {
        let other = scope.spawn(|| fill("plain::fill<2>", 2));
        fill("fill<1>", 1).and(other.join().expect("it does not panic"))
    })?;
    expect_error(
        module.kernel("fill"),
        "any of these kernels; name one of them:\n  plain::fill<",
    )?;
    expect_error(module.kernel("fill<3>"), "\n  reverse_in_shared")
}

fn refusals(f: &Fixture, module: Module) -> Result<()> {
    let (kernel, values) = (module.kernel("reverse_in_shared")?, f.ones(1)?);
    let launch = || kernel.launch_builder(&f.stream).buffer(&values);
    let huge = LaunchConfig {
        shared_mem_bytes: 1 << 20,
        ..grid(1, 1)
    };
    let deep = LaunchConfig {
        block_dim: (1, 1, 128),
        ..grid(1, 1)
    };
    for (launch, config, problem) in [
        (launch().value(&0u32), deep, "too long on one axis"),
        (launch(), grid(1, 1), "it takes 2 arguments, and got 1"),
        (launch().value(&0u32).value(&0u32), grid(1, 1), "and got 3"),
        (launch().value(&0u64), grid(1, 1), "argument 2 has 8 bytes"),
        (
            launch().value(&0u32),
            grid(1, 2000),
            "cannot have 2000 threads",
        ),
        (launch().value(&0u32), grid(0, 1), "0 blocks"),
        (
            launch().value(&0u32),
            huge,
            "bytes of dynamic shared memory",
        ),
    ] {
        // SAFETY: with a length of 0 the kernel touches nothing.
        let launched = unsafe { launch.launch_collective(&f.comm, config) };
        expect_error(launched, problem)?;
    }
    f.expect_everyone(&f.comm)
}

fn structure(f: &Fixture, module: Module) -> Result<()> {
    #[derive(Clone, Copy)]
    #[repr(C)]
    struct Scaling {
        src: u64,
        dst: u64,
        factor: u8,
    }
    let (kernel, side) = (module.kernel("scale")?, f.stream.context().new_stream()?);
    let (src, mut dst) = (f.upload(&[1u32, 2, 3])?, f.zeros::<u32>(3)?);
    let scaling = Scaling {
        src: src.device_ptr(&f.stream).0,
        dst: dst.device_ptr(&f.stream).0,
        factor: 7,
    };
    let launch = kernel.launch_builder(&side).structure(&scaling);
    // SAFETY: the struct is the kernel's, and each buffer has an element for each thread.
    unsafe { launch.reads(&src).writes(&mut dst).launch(grid(1, 3)) }?;
    drop((src, kernel, module));
    expect_equal(&f.stream.clone_dtoh(&dst)?, &[7, 14, 21])
}

fn cooperative(f: &Fixture, module: Module) -> Result<()> {
    let (kernel, mut arrived) = (module.kernel("meet")?, f.zeros::<u32>(1)?);
    let most = kernel.max_blocks(1024, 0)?;
    let mut meet = |blocks| {
        let launch = kernel.launch_builder(&f.stream).buffer_mut(&mut arrived);
        // SAFETY: the kernel counts in one element.
        unsafe { launch.cooperative().launch(grid(blocks, 1024)) }
    };
    expect_error(meet(most + 1), "cannot all run at once")?;
    meet(most)?;
    f.expect(&arrived, &[most])
}

fn shared_memory(f: &Fixture, module: Module) -> Result<()> {
    let kernel = module.kernel("reverse_in_shared")?;
    // Any kernel may have 48 KiB, and Turing has no more than 64.
    for len in [16_000u32, 100, 15_000] {
        let mut values = f.upload(&Vec::from_iter(0..len))?;
        let config = LaunchConfig {
            shared_mem_bytes: 4 * len,
            ..grid(1, 256)
        };
        let launch = kernel.launch_builder(&f.stream).buffer_mut(&mut values);
        // SAFETY: the buffer and the shared memory both hold `len` elements.
        unsafe { launch.value(&len).launch(config) }?;
        f.expect(&values, &Vec::from_iter((0..len).rev()))?;
    }
    Ok(())
}

fn clusters(f: &Fixture, module: Module) -> Result<()> {
    needs_hopper(f)?;
    let (kernel, mut out) = (module.kernel("place_in_cluster")?, f.zeros::<u32>(4)?);
    let most = kernel.max_blocks_in_clusters(1, 0, (2, 1, 1))?;
    expect_equal(&[most % 2, most.min(4)], &[0, 4])?;
    let mut place = |size| {
        let launch = kernel.launch_builder(&f.stream).buffer_mut(&mut out);
        // SAFETY: the kernel writes an element for each block.
        unsafe {
            launch
                .cluster((size, 1, 1))
                .launch_collective(&f.comm, grid(4, 1))
        }
    };
    expect_error(place(0), "cannot run in clusters")?;
    expect_error(place(64), "cannot run in clusters")?;
    place(2)?;
    f.expect(&out, &[0, 1, 0, 1])?;
    let launch = kernel.launch_builder(&f.stream).buffer_mut(&mut out);
    // SAFETY: as above.
    let uneven = unsafe { launch.cluster((2, 1, 1)).launch(grid(3, 1)) };
    expect_error(uneven, "not made of whole clusters")
}

fn programmatic(f: &Fixture, module: Module) -> Result<()> {
    needs_hopper(f)?;
    let (lead, follow) = (module.kernel("lead")?, module.kernel("follow")?);
    let flags = f.zeros::<u32>(2)?;
    // Tracking would put events between the two.
    let address = flags.device_ptr(&f.stream).0;
    // SAFETY: both kernels use two elements, which outlive them.
    unsafe {
        lead.launch_builder(&f.stream)
            .value(&address)
            .launch(grid(1, 1))?;
        let launch = follow.launch_builder(&f.stream).value(&address);
        launch.programmatic().launch(grid(1, 1))?;
    }
    f.expect(&flags, &[1, 1])
}

fn graph(f: &Fixture, module: Module) -> Result<()> {
    let (kernel, out) = (module.kernel("fill<2>")?, Shared::new(f.zeros::<u32>(4)?));
    let (mut part, mut slice) = (out.slice(1..3)?, f.zeros::<u32>(2)?);
    let graph = capture(&f.stream, || {
        let launch = || kernel.launch_builder(&f.stream);
        // SAFETY: the kernel writes an element for each block.
        unsafe {
            expect_error(launch().buffer_mut(&mut slice).launch(grid(2, 1)), "graph")?;
            Ok(launch().buffer_mut(&mut part).launch(grid(2, 1))?)
        }
    })?;
    drop((kernel, module, part));
    // A load unloads what has no owner.
    Module::load(&f.comm, PLAIN)?;
    graph.launch()?;
    f.expect(&out, &[0, 2, 2, 0])
}
