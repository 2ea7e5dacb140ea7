//! Predefined and split teams.

use anyhow::{Context, Result, ensure};
use nvshmem::{Error, Sum, Symmetric, Team};

use super::Fixture;
use crate::harness::{Suite, expect_equal, expect_error};

pub fn run(suite: &mut Suite, f: &Fixture) {
    let (world, all) = (&f.world, f.world.team());
    let everyone: Vec<usize> = (0..f.n).collect();

    suite.scenario("team/shared", || {
        f.need_mps()?;
        let probe = Probe::new(f)?;
        let mut mapped = Vec::new();
        for pe in 0..f.n {
            mapped.extend(probe.words.peer_ptr(pe)?.map(|_| pe));
        }
        probe.expect(&world.shared_team()?, &mapped)
    });

    suite.scenario("team/predefined", || {
        f.need_mps()?;
        let probe = Probe::new(f)?;
        probe.expect(&all, &everyone)?;
        let (node, across) = (world.node_team()?, world.cross_node_team()?);
        ensure!(
            node.n_pes() * across.n_pes() == f.n,
            "{node:?} and {across:?} do not span the world"
        );
        probe.expect(&node, node.members())?;
        probe.expect(&across, across.members())
    });

    for start in 0..f.n {
        for stride in 1..=2 {
            let members: Vec<usize> = (start..f.n).step_by(stride).collect();
            suite.scenario(
                format_args!("team/split_strided/from {start} by {stride}"),
                || {
                    f.need_mps()?;
                    let probe = Probe::new(f)?;
                    let team = all.split_strided(start, stride, members.len())?;
                    ensure!(team.is_some() == members.contains(&f.me), "got {team:?}");
                    team.map_or(Ok(()), |team| probe.expect(&team, &members))
                },
            );
        }
    }

    for width in 1..=f.n + 1 {
        suite.scenario(format_args!("team/split_2d/{width}"), || {
            f.need_mps()?;
            let probe = Probe::new(f)?;
            let (row, column) = all.split_2d(width)?;
            let sharing = |place: &dyn Fn(usize) -> usize| -> Vec<usize> {
                (0..f.n).filter(|&pe| place(pe) == place(f.me)).collect()
            };
            probe.expect(&row, &sharing(&|pe| pe / width))?;
            probe.expect(&column, &sharing(&|pe| pe % width))?;
            for pe in 0..row.n_pes() {
                let in_column = (pe == row.my_pe()).then(|| column.my_pe());
                expect_equal(&[row.translate_pe(pe, &column)?], &[in_column])?;
                expect_equal(
                    &[row.translate_pe(pe, &all)?],
                    &[Some(f.me / width * width + pe)],
                )?;
            }
            Ok(())
        });
    }

    suite.scenario("team/a split team splits again", || {
        f.need_mps()?;
        let probe = Probe::new(f)?;
        let (_, column) = all.split_2d(2)?;
        let (pair, alone) = column.split_2d(2)?;
        let same_pair = |&pe: &usize| pe % 2 == f.me % 2 && pe / 4 == f.me / 4;
        probe.expect(&pair, &(0..f.n).filter(same_pair).collect::<Vec<_>>())?;
        probe.expect(&alone, &(f.me % 4..f.n).step_by(4).collect::<Vec<_>>())
    });

    suite.scenario("team/dropped teams make room for more", || {
        f.need_mps()?;
        let probe = Probe::new(f)?;
        let mut teams = Vec::new();
        let refusal = loop {
            match all.split_strided(0, 1, f.n) {
                Ok(team) => teams.push(team.context("every PE is a member")?),
                Err(error) => break error,
            }
        };
        ensure!(
            matches!(refusal, Error::TooManyTeams { .. }),
            "got {refusal}"
        );
        teams
            .iter()
            .try_for_each(|team| probe.expect(team, &everyone))?;
        // One member's handle keeps a team.
        teams.truncate(if f.me == 0 { teams.len() } else { 0 });
        expect_error(all.split_strided(0, 1, f.n), "NVSHMEM_MAX_TEAMS")?;
        drop(teams);
        for _ in 0..12 {
            probe.expect(
                &all.split_strided(0, 1, f.n)?.context("a member")?,
                &everyone,
            )?;
        }
        Ok(world.reclaim()?)
    });

    suite.scenario("team/different splits are refused everywhere", || {
        f.need_mps()?;
        f.need_peers()?;
        let size = if f.me == f.n - 1 { 2 } else { 1 };
        expect_error(
            all.split_strided(0, 1, size),
            &format!("rank {} asked for", f.n - 1),
        )?;
        Probe::new(f)?.expect(&all, &everyone)
    });

    suite.scenario("team/collectives on two streams keep their order", || {
        f.need_mps()?;
        let streams = [world.context().new_stream()?, world.context().new_stream()?];
        let words = world.alloc::<u64>(9)?;
        words.slice(..1)?.copy_from_host(&[1], &f.stream)?;
        for step in 0..8 {
            let (from, mut to) = (words.slice(step..=step)?, words.slice(step + 1..=step + 1)?);
            all.reduce(&from, &mut to, Sum, &streams[step % 2])?;
        }
        let powers: Vec<u64> = (0..9).map(|step| (f.n as u64).wrapping_pow(step)).collect();
        expect_equal(&words.to_vec(&streams[1])?, &powers)
    });
}

/// Finds out who is really in a team. It is allocated first, because that takes all PEs.
struct Probe<'a> {
    f: &'a Fixture,
    /// This PE's number, a sum, a word from the next member, and room for every member's number.
    words: Symmetric<u64>,
}

impl<'a> Probe<'a> {
    fn new(f: &'a Fixture) -> Result<Self> {
        let words = f.world.alloc(3 + f.n)?;
        words
            .slice(..1)?
            .copy_from_host(&[f.me as u64], &f.stream)?;
        Ok(Self { f, words })
    }

    fn expect(&self, team: &Team, members: &[usize]) -> Result<()> {
        let (words, stream, n) = (&self.words, &self.f.stream, members.len());
        expect_equal(team.members(), members)?;
        ensure!(
            team.n_pes() == n && members[team.my_pe()] == self.f.me,
            "{team:?}"
        );
        let (mine, mut got) = (words.slice(..1)?, words.slice(3..3 + n)?);
        team.reduce(&mine, &mut words.slice(1..2)?, Sum, stream)?;
        team.collect(&mine, &mut got, stream)?;
        words
            .slice(2..3)?
            .put_nbi(&mine, members[(team.my_pe() + n - 1) % n], stream)?;
        team.barrier(stream)?;

        let numbers: Vec<u64> = members.iter().map(|&pe| pe as u64).collect();
        let head = [numbers.iter().sum(), numbers[(team.my_pe() + 1) % n]];
        expect_equal(
            &words.slice(1..3 + n)?.to_vec(stream)?,
            &[&head[..], &numbers].concat(),
        )?;
        team.broadcast(&mine, &mut got.slice(..1)?, n - 1, stream)?;
        team.sync(stream)?;
        expect_equal(&got.slice(..1)?.to_vec(stream)?, &numbers[n - 1..])
    }
}
