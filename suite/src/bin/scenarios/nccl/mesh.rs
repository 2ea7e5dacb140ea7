//! The `gpucomm-mesh` crate.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use gpucomm_mesh::{
    Float, Mesh, Sharded, broadcast_value, gather_values, global_norm, max, recv_tensor,
    send_tensor, sum,
};
use nccl::{Sum, bf16, f16};
use serde::{Deserialize, Serialize};

use super::Fixture;
use super::numbers::Number;
use crate::harness::{Suite, expect_equal, expect_error, for_types};

pub fn run(suite: &mut Suite, f: &Fixture) {
    let mut scenario = |name: &str, run: fn(&Fixture) -> Result<()>| {
        suite.scenario(format_args!("mesh/{name}"), || run(f));
    };
    scenario("dimensions", dimensions);
    scenario("shapes_that_are_refused", refused_shapes);
    scenario("numbers_and_values", values);
    scenario("a_tensor_with_its_shape", tensors);
    scenario("parts_end_to_end", join);
    scenario("shards_refuse_misuse", misuse);
    for_types!(of_type(suite, f): f16, bf16, f32, f64);
}

fn dimensions(f: &Fixture) -> Result<()> {
    let width = if f.size.is_multiple_of(2) { 2 } else { 1 };
    let mesh = Mesh::new(&f.comm, &[("data", None), ("tensor", Some(width))])?;
    let (row, column, height) = (f.rank / width, f.rank % width, f.size / width);
    f.expect_members(
        mesh.comm("tensor")?,
        &Vec::from_iter(row * width..(row + 1) * width),
    )?;
    f.expect_members(
        mesh.comm("data")?,
        &Vec::from_iter((column..f.size).step_by(width)),
    )?;
    expect_equal(
        &[mesh.coordinate("data")?, mesh.coordinate("tensor")?],
        &[row, column],
    )?;
    let neighbours = (row.checked_sub(1), (row + 1 < height).then_some(row + 1));
    expect_equal(&[mesh.neighbours("data")?], &[neighbours])?;
    let turned = mesh.flatten(&["tensor", "data"])?;
    expect_equal(
        &[turned.name(), mesh.comm("data")?.name()],
        &["tensor+data".into(), "data".into()],
    )?;
    f.expect_members(
        &turned,
        &Vec::from_iter((0..f.size).map(|it| it % height * width + it / height)),
    )?;
    expect_error(mesh.comm("expert"), r#"use one of ["data", "tensor"]"#)?;
    expect_error(mesh.flatten(&["data", "data"]), "twice")
}

fn refused_shapes(f: &Fixture) -> Result<()> {
    let both = format!("[data = {}] cannot be made of {} ranks", f.size + 1, f.size);
    expect_error(Mesh::new(&f.comm, &[("data", Some(f.size + 1))]), &both)?;
    f.needs_two_ranks()?;
    let name = if f.rank == 0 { "data" } else { "shard" };
    expect_error(Mesh::new(&f.comm, &[(name, None)]), "give all the same")
}

/// Only a format that describes itself can carry it.
#[derive(Debug, Deserialize, PartialEq, Serialize)]
#[serde(untagged)]
enum Loose {
    Text(String),
    Table(BTreeMap<String, Loose>),
}

struct Broken;

impl Serialize for Broken {
    fn serialize<S: serde::Serializer>(&self, _: S) -> Result<S::Ok, S::Error> {
        Err(serde::ser::Error::custom("it is broken"))
    }
}

impl<'de> Deserialize<'de> for Broken {
    fn deserialize<D: serde::Deserializer<'de>>(_: D) -> Result<Self, D::Error> {
        Ok(Self)
    }
}

fn values(f: &Fixture) -> Result<()> {
    let (comm, root) = (&f.comm, f.size - 1);
    expect_equal(&[sum(comm, f.rank as u32 + 1)?], &[f.total()])?;
    expect_equal(&[max(comm, f.rank as f64 - 0.5)?], &[f.size as f64 - 1.5])?;
    let of = |rank: usize| Loose::Table([("x".repeat(rank << 16), Loose::Text("y".into()))].into());
    expect_equal(
        &gather_values(comm, &of(f.rank))?,
        &Vec::from_iter((0..f.size).map(of)),
    )?;
    let own = (f.rank == root).then(|| of(root));
    ensure!(
        broadcast_value(comm, own.as_ref(), root)? == of(root),
        "wrong value"
    );
    expect_error(broadcast_value::<u8>(comm, None, root), "gave none")?;
    expect_error(broadcast_value(comm, Some(&Broken), root), "it is broken")?;
    expect_error(broadcast_value(comm, Some(&1), f.size), "there is no rank")
}

fn tensors(f: &Fixture) -> Result<()> {
    f.needs_two_ranks()?;
    if f.rank == 0 {
        expect_error(
            send_tensor(&f.comm, &f.ones(6)?, &[2, 2], 1),
            "must have 6 elements",
        )?;
        for (len, shape) in [(6, &[6][..]), (6, &[2, 1, 3]), (1, &[]), (0, &[4, 0])] {
            send_tensor(&f.comm, &f.ones(len)?, shape, 1)?;
        }
    } else if f.rank == 1 {
        expect_error(recv_tensor::<f32>(&f.comm, 0), "has sent u32, not f32")?;
        for (len, shape) in [(6, &[2, 1, 3][..]), (1, &[]), (0, &[4, 0])] {
            let (tensor, got) = recv_tensor::<u32>(&f.comm, 0)?;
            expect_equal(&got, shape)?;
            f.expect(&tensor, &vec![1; len])?;
        }
    }
    Ok(f.comm.synchronize()?)
}

/// More parts than one launch takes, at every alignment.
fn join(f: &Fixture) -> Result<()> {
    let values = Vec::from_iter((0..70_001).map(|at| (at % 251) as u8));
    let all = f.upload(&values)?;
    let ranges = Vec::from_iter((0..300).map(|at| at % 17..at % 17 + at * at % 4099));
    let parts = Vec::from_iter(ranges.iter().map(|range| all.slice(range.clone())));
    let expected = Vec::from_iter(ranges.into_iter().flat_map(|range| values[range].to_vec()));
    f.expect(&gpucomm_mesh::device::join(&f.comm, &parts)?, &expected)
}

fn misuse(f: &Fixture) -> Result<()> {
    let mut sharded = Sharded::<f32>::zeros(&f.comm, 5)?;
    let in_flight = sharded.all_gather()?;
    expect_error(sharded.shard_mut(), "join it first")?;
    f.expect(&in_flight.join(&f.stream)?, &[0.0; 5])?;
    sharded.shard_mut()?;
    expect_error(sharded.reduce_scatter(&f.zeros(6)?, Sum), "give it 5")?;
    expect_error(global_norm(&f.comm, &[f.ones(1)?], &[]), "holds u32")?;
    f.needs_two_ranks()?;
    expect_error(
        Sharded::<f32>::zeros(&f.comm, 7 + f.rank.min(1)),
        "from 7 to 8",
    )
}

fn of_type<T: Float<Sum: Number> + Number>(suite: &mut Suite, f: &Fixture) {
    for len in [0, 1, 7, 70_001] {
        suite.scenario(format_args!("mesh/shards/{}/{len}", T::TYPE), || {
            let values = Vec::from_iter((0..len).map(|at| T::new((at % 9) as _)));
            let full = f.upload(&values)?;
            let sharded = Sharded::new(&f.comm, &full)?;
            f.expect(&sharded.shard(), &values[sharded.range()])?;
            f.expect(&sharded.all_gather()?.wait()?, &values)?;
            let root = f.size - 1;
            ensure!(
                sharded.gather(root)? == (f.rank == root).then_some(values),
                "wrong checkpoint"
            );

            // No 16-bit type holds the sum of 2,048 and an odd number.
            let of = |rank: usize, at: usize| if rank == 0 { 2048 } else { at % 5 };
            let gradient = f.upload(&Vec::from_iter(
                (0..len).map(|at| T::new(of(f.rank, at) as _)),
            ))?;
            let total = |at| T::Sum::new((0..f.size).map(|rank| of(rank, at)).sum::<usize>() as _);
            let sums = sharded.reduce_scatter(&gradient, Sum)?.join(&f.stream)?;
            f.expect(&sums, &Vec::from_iter(sharded.range().map(total)))?;

            let squares: usize = (0..len).map(|at| (at % 9).pow(2)).sum();
            let norm = global_norm(&f.comm, &[sharded.shard()], &[full.as_view()])?;
            expect_equal(&[norm], &[(2.0 * squares as f64).sqrt()])
        });
    }
}
