//! Broadcast, collect and all-to-all.

use super::Fixture;
use super::sample::{Sample, data};
use crate::harness::{SIZES, Suite, expect_equal, for_types};

pub fn run(suite: &mut Suite, f: &Fixture) {
    for_types!(all: moves(suite, f));

    suite.scenario(
        "collective/a late member's destination is not written early",
        || {
            f.need_mps()?;
            let (source, mut target) = (f.source::<u32>(37)?, f.target(37)?);
            let mut before = vec![0; 37];
            if f.me == f.n - 1 {
                std::thread::sleep(std::time::Duration::from_millis(100));
                before = target.buffer.to_vec(&f.stream)?;
            }
            f.world
                .team()
                .broadcast(&source, &mut target.buffer, 0, &f.stream)?;
            target.expect(&data(0, 0..37))?;
            expect_equal(&before, &[0; 37])
        },
    );
}

fn moves<T: Sample>(suite: &mut Suite, f: &Fixture) {
    let (team, stream, root) = (f.world.team(), &f.stream, f.n - 1);
    for len in SIZES {
        let name = |operation| format!("collective/{operation}/{}/{len}", T::TYPE);
        suite.scenario(name("broadcast"), || {
            f.need_mps()?;
            let (source, mut target) = (f.source::<T>(len)?, f.target(len)?);
            team.broadcast(&source, &mut target.buffer, root, stream)?;
            target.expect(&data(root, 0..len))
        });
        suite.scenario(name("broadcast_in_place"), || {
            f.need_mps()?;
            let mut target = f.target::<T>(len)?;
            target.buffer.copy_from_host(&data(f.me, 0..len), stream)?;
            team.broadcast_in_place(&mut target.buffer, 0, stream)?;
            target.expect(&data(0, 0..len))
        });
        suite.scenario(name("collect"), || {
            f.need_mps()?;
            let (source, mut target) = (f.source::<T>(len)?, f.target(len * f.n)?);
            team.collect(&source, &mut target.buffer, stream)?;
            target.expect(&(0..f.n).flat_map(|pe| data(pe, 0..len)).collect::<Vec<_>>())
        });
        suite.scenario(name("all_to_all"), || {
            f.need_mps()?;
            let (source, mut target) = (f.source::<T>(len * f.n)?, f.target(len * f.n)?);
            team.all_to_all(&source, &mut target.buffer, stream)?;
            let block = |pe| data(pe, f.me * len..(f.me + 1) * len);
            target.expect(&(0..f.n).flat_map(block).collect::<Vec<_>>())
        });
    }
}
