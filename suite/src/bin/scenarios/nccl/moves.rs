//! Every operation that only moves data, with every type.

use anyhow::Result;
use nccl::{DataType, Dynamic, Sum};

use super::Fixture;
use super::numbers::{Number, pattern};
use crate::harness::{Suite, each_size, for_types};

pub fn run(suite: &mut Suite, f: &Fixture) {
    for_types!(all: of_type(suite, f));
    suite.scenario("views_touch_only_their_range", || {
        let (src, mut dst) = (f.ones(9)?, f.zeros::<u32>(7)?);
        f.comm
            .all_reduce(&src.slice(3..6), &mut dst.slice_mut(1..4), Sum)?;
        let total = f.total();
        f.expect(&dst, &[0, total, total, total, 0, 0, 0])
    });
    suite.scenario("a_type_chosen_at_run_time_is_reduced_as_that_type", || {
        let bytes = |value: f32| value.to_ne_bytes().repeat(5);
        let (src, mut dst) = (f.upload(&bytes(f.rank as f32 + 1.0))?, f.zeros::<u8>(20)?);
        let src = Dynamic::new(&src, DataType::F32)?;
        f.comm
            .all_reduce(&src, &mut Dynamic::new(&mut dst, DataType::F32)?, Sum)?;
        f.expect(&dst, &bytes(f.total() as f32))
    });
}

fn of_type<T: Number>(suite: &mut Suite, f: &Fixture) {
    let (comm, rank, size, root) = (&f.comm, f.rank, f.size, f.size / 2);
    let part = pattern::<T>;
    let parts = |each: &dyn Fn(usize) -> Vec<T>| (0..size).map(each).collect::<Vec<_>>().concat();
    let mut scenario = |name: &str, run: &dyn Fn(usize) -> Result<()>| {
        suite.scenario(format_args!("{name}/{}", T::TYPE), || each_size(run));
    };

    scenario("broadcast", &|len| {
        let (src, mut dst) = (f.upload(&part(rank, len))?, f.zeros(len)?);
        comm.broadcast((rank == root).then_some(&src), &mut dst, root)?;
        f.expect(&dst, &part(root, len))
    });
    scenario("broadcast_in_place", &|len| {
        let mut buffer = f.upload(&part(rank, len))?;
        comm.broadcast_in_place(&mut buffer, root)?;
        f.expect(&buffer, &part(root, len))
    });
    scenario("all_gather", &|len| {
        let mut dst = f.zeros(len * size)?;
        comm.all_gather(&f.upload(&part(rank, len))?, &mut dst)?;
        f.expect(&dst, &parts(&|from| part(from, len)))
    });
    scenario("all_gather_in_place", &|len| {
        let mut buffer = f.upload(&parts(&|at| part(if at == rank { rank } else { 99 }, len)))?;
        comm.all_gather_in_place(&mut buffer)?;
        f.expect(&buffer, &parts(&|from| part(from, len)))
    });
    scenario("all_gather_uneven", &|len| {
        let counts: Vec<_> = (0..size).map(|from| len * ((from + 1) % 3)).collect();
        let mut dst = f.zeros(counts.iter().sum())?;
        comm.all_gather_uneven(&f.upload(&part(rank, counts[rank]))?, &mut dst, &counts)?;
        f.expect(&dst, &parts(&|from| part(from, counts[from])))
    });
    scenario("all_to_all", &|len| {
        let mut dst = f.zeros(len * size)?;
        comm.all_to_all(
            &f.upload(&parts(&|to| part(rank * size + to, len)))?,
            &mut dst,
        )?;
        f.expect(&dst, &parts(&|from| part(from * size + rank, len)))
    });
    scenario("all_to_all_uneven", &|len| {
        let count = |from: usize, to: usize| len * ((from + 2 * to + 1) % 3);
        let piece = |from: usize, to: usize| part(from * size + to, count(from, to));
        let send: Vec<_> = (0..size).map(|to| count(rank, to)).collect();
        let recv: Vec<_> = (0..size).map(|from| count(from, rank)).collect();
        let mut dst = f.zeros(recv.iter().sum())?;
        comm.all_to_all_uneven(
            &f.upload(&parts(&|to| piece(rank, to)))?,
            &send,
            &mut dst,
            &recv,
        )?;
        f.expect(&dst, &parts(&|from| piece(from, rank)))
    });
    scenario("gather", &|len| {
        let mut dst = f.zeros(len * size)?;
        comm.gather(&f.upload(&part(rank, len))?, Some(&mut dst), root)?;
        match rank == root {
            true => f.expect(&dst, &parts(&|from| part(from, len))),
            false => f.expect(&dst, &vec![T::default(); len * size]),
        }
    });
    scenario("scatter", &|len| {
        let (src, mut dst) = (f.upload(&parts(&|to| part(rank + to, len)))?, f.zeros(len)?);
        comm.scatter((rank == root).then_some(&src), &mut dst, root)?;
        f.expect(&dst, &part(root + rank, len))
    });
    scenario("send_and_recv_in_a_group", &|len| {
        let (src, mut dst) = (f.upload(&part(rank, len))?, f.zeros(len)?);
        comm.group(|group| {
            group.send(&src, f.next())?;
            group.recv(&mut dst, f.previous())
        })?;
        f.expect(&dst, &part(f.previous(), len))
    });
    scenario("send_and_recv_down_a_chain", &|len| {
        let mut buffer = f.upload(&part(rank, len))?;
        if rank > 0 {
            comm.recv(&mut buffer, rank - 1)?;
        }
        if rank + 1 < size {
            comm.send(&buffer, rank + 1)?;
        }
        f.expect(&buffer, &part(0, len))
    });
}
