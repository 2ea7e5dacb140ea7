//! Every operation that only moves data, with every type.

use anyhow::{Context, Result};
use nccl::{DataType, Dynamic, F8E4M3, F8E5M2, Sum, bf16, f16};

use super::Rig;
use super::numbers::{Number, pattern};
use crate::harness::{SIZES, Suite};

pub fn run(suite: &mut Suite, rig: &Rig) {
    for of_type in [
        of_type::<i8>,
        of_type::<u8>,
        of_type::<i16>,
        of_type::<u16>,
        of_type::<i32>,
        of_type::<u32>,
        of_type::<i64>,
        of_type::<u64>,
        of_type::<f16>,
        of_type::<bf16>,
        of_type::<f32>,
        of_type::<f64>,
        of_type::<F8E4M3>,
        of_type::<F8E5M2>,
    ] {
        of_type(suite, rig);
    }
    suite.scenario("views_touch_only_their_range", || {
        let (src, mut dst) = (rig.ones(9)?, rig.zeros::<u32>(7)?);
        rig.comm
            .all_reduce(&src.slice(3..6), &mut dst.slice_mut(1..4), Sum)?;
        let total = rig.total();
        rig.expect(&dst, &[0, total, total, total, 0, 0, 0])
    });
    suite.scenario("a_type_chosen_at_run_time_is_reduced_as_that_type", || {
        let bytes = |value: f32| value.to_ne_bytes().repeat(5);
        let (src, mut dst) = (
            rig.upload(&bytes(rig.rank as f32 + 1.0))?,
            rig.zeros::<u8>(20)?,
        );
        let src = Dynamic::new(&src, DataType::F32)?;
        rig.comm
            .all_reduce(&src, &mut Dynamic::new(&mut dst, DataType::F32)?, Sum)?;
        rig.expect(&dst, &bytes(rig.total() as f32))
    });
}

fn of_type<T: Number>(suite: &mut Suite, rig: &Rig) {
    let Rig {
        comm, rank, size, ..
    } = rig;
    let (rank, size, root) = (*rank, *size, size / 2);
    let part = pattern::<T>;
    let parts = |each: &dyn Fn(usize) -> Vec<T>| (0..size).map(each).collect::<Vec<_>>().concat();
    let mut scenario = |name: &str, run: &dyn Fn(usize) -> Result<()>| {
        suite.scenario(format_args!("{name}/{}", T::TYPE), || {
            SIZES
                .into_iter()
                .try_for_each(|len| run(len).with_context(|| format!("length {len}")))
        });
    };

    scenario("broadcast", &|len| {
        let (src, mut dst) = (rig.upload(&part(rank, len))?, rig.zeros(len)?);
        comm.broadcast((rank == root).then_some(&src), &mut dst, root)?;
        rig.expect(&dst, &part(root, len))
    });
    scenario("broadcast_in_place", &|len| {
        let mut buffer = rig.upload(&part(rank, len))?;
        comm.broadcast_in_place(&mut buffer, root)?;
        rig.expect(&buffer, &part(root, len))
    });
    scenario("all_gather", &|len| {
        let mut dst = rig.zeros(len * size)?;
        comm.all_gather(&rig.upload(&part(rank, len))?, &mut dst)?;
        rig.expect(&dst, &parts(&|from| part(from, len)))
    });
    scenario("all_gather_in_place", &|len| {
        let mut buffer = rig.upload(&parts(&|at| part(if at == rank { rank } else { 99 }, len)))?;
        comm.all_gather_in_place(&mut buffer)?;
        rig.expect(&buffer, &parts(&|from| part(from, len)))
    });
    scenario("all_gather_uneven", &|len| {
        let counts: Vec<_> = (0..size).map(|from| len * ((from + 1) % 3)).collect();
        let mut dst = rig.zeros(counts.iter().sum())?;
        comm.all_gather_uneven(&rig.upload(&part(rank, counts[rank]))?, &mut dst, &counts)?;
        rig.expect(&dst, &parts(&|from| part(from, counts[from])))
    });
    scenario("all_to_all", &|len| {
        let mut dst = rig.zeros(len * size)?;
        comm.all_to_all(
            &rig.upload(&parts(&|to| part(rank * size + to, len)))?,
            &mut dst,
        )?;
        rig.expect(&dst, &parts(&|from| part(from * size + rank, len)))
    });
    scenario("all_to_all_uneven", &|len| {
        let count = |from: usize, to: usize| len * ((from + 2 * to + 1) % 3);
        let piece = |from: usize, to: usize| part(from * size + to, count(from, to));
        let send: Vec<_> = (0..size).map(|to| count(rank, to)).collect();
        let recv: Vec<_> = (0..size).map(|from| count(from, rank)).collect();
        let mut dst = rig.zeros(recv.iter().sum())?;
        comm.all_to_all_uneven(
            &rig.upload(&parts(&|to| piece(rank, to)))?,
            &send,
            &mut dst,
            &recv,
        )?;
        rig.expect(&dst, &parts(&|from| piece(from, rank)))
    });
    scenario("gather", &|len| {
        let mut dst = rig.zeros(len * size)?;
        comm.gather(&rig.upload(&part(rank, len))?, Some(&mut dst), root)?;
        match rank == root {
            true => rig.expect(&dst, &parts(&|from| part(from, len))),
            false => rig.expect(&dst, &vec![T::default(); len * size]),
        }
    });
    scenario("scatter", &|len| {
        let (src, mut dst) = (
            rig.upload(&parts(&|to| part(rank + to, len)))?,
            rig.zeros(len)?,
        );
        comm.scatter((rank == root).then_some(&src), &mut dst, root)?;
        rig.expect(&dst, &part(root + rank, len))
    });
    scenario("send_and_recv_in_a_group", &|len| {
        let (src, mut dst) = (rig.upload(&part(rank, len))?, rig.zeros(len)?);
        comm.group(|group| {
            group.send(&src, rig.next())?;
            group.recv(&mut dst, rig.previous())
        })?;
        rig.expect(&dst, &part(rig.previous(), len))
    });
    scenario("send_and_recv_down_a_chain", &|len| {
        let mut buffer = rig.upload(&part(rank, len))?;
        if rank > 0 {
            comm.recv(&mut buffer, rank - 1)?;
        }
        if rank + 1 < size {
            comm.send(&buffer, rank + 1)?;
        }
        rig.expect(&buffer, &part(0, len))
    });
}
