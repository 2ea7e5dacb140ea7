//! Models of the flags in `kernels.cu`, checked in every order that relaxed stores allow.

use std::collections::HashSet;
use std::hash::Hash;

const RANKS: usize = 3;

/// Visits all states. `next` fails for a wrong one, and one that leads nowhere must be final.
fn explore<S: Clone + Eq + Hash>(
    start: S,
    next: impl Fn(&S) -> Result<Vec<S>, &'static str>,
    is_final: impl Fn(&S) -> bool,
) -> Result<(), &'static str> {
    let (mut seen, mut open) = (HashSet::from([start.clone()]), vec![start]);
    while let Some(state) = open.pop() {
        let following = next(&state)?;
        if following.is_empty() && !is_final(&state) {
            return Err("stuck");
        }
        open.extend(following.into_iter().filter(|it| seen.insert(it.clone())));
    }
    Ok(())
}

fn peers(rank: usize) -> impl Iterator<Item = usize> {
    (0..RANKS).filter(move |&peer| peer != rank)
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Lines {
    ranks: [Rank; RANKS],
    /// By receiver, turn and sender: the kernel that sent the line, if its flag is set.
    inboxes: [[[Option<u8>; RANKS]; 2]; RANKS],
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Rank {
    kernel: u8,
    /// For each peer, whether this kernel's line has landed there, and how far that of the peer has
    /// come: unread, read, or cleared.
    has_landed: [bool; RANKS],
    received: [u8; RANKS],
}

/// The kernels are broadcasts from these roots, or exchanges among all.
fn flags(roots: &[Option<usize>], hears_from_all: bool, clears: bool) -> Result<(), &'static str> {
    let next = |state: &Lines| {
        let mut following = Vec::new();
        for (me, rank) in state.ranks.iter().enumerate() {
            let Some(root) = roots.get(usize::from(rank.kernel)) else {
                continue;
            };
            let sends = |rank| hears_from_all || root.is_none_or(|root| root == rank);
            let (turn, count) = (usize::from(rank.kernel % 2), following.len());
            let mut step = |change: &dyn Fn(&mut Lines)| {
                following.push(state.clone());
                change(following.last_mut().unwrap());
            };
            let mut is_waiting = false;
            for peer in peers(me) {
                if sends(me) && !rank.has_landed[peer] {
                    step(&|it| {
                        (it.ranks[me].has_landed[peer], it.inboxes[peer][turn][me]) =
                            (true, Some(rank.kernel))
                    });
                }
                match (rank.received[peer], state.inboxes[me][turn][peer]) {
                    _ if !sends(peer) => {}
                    (0, None) => is_waiting = true,
                    (0, Some(kernel)) if kernel != rank.kernel => {
                        return Err("another kernel's data");
                    }
                    (0, Some(_)) => step(&|it| it.ranks[me].received[peer] = 2 - u8::from(clears)),
                    (1, _) => step(&|it| {
                        (it.ranks[me].received[peer], it.inboxes[me][turn][peer]) = (2, None)
                    }),
                    _ => {}
                }
            }
            // A kernel ends only when its stores have landed.
            if following.len() == count && !is_waiting {
                following.push(state.clone());
                following[count].ranks[me] = Rank {
                    kernel: rank.kernel + 1,
                    ..Rank::default()
                };
            }
        }
        Ok(following)
    };
    let is_final = |state: &Lines| {
        state
            .ranks
            .iter()
            .all(|it| usize::from(it.kernel) == roots.len())
    };
    explore(Lines::default(), next, is_final)
}

#[test]
fn a_line_is_never_overwritten_early_or_read_twice() {
    let roots = [None, Some(0), Some(0), Some(0), None];
    assert_eq!(flags(&roots, true, true), Ok(()));
    assert!(flags(&roots, false, true).is_err());
    assert_eq!(flags(&roots, true, false), Err("another kernel's data"));
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Counts {
    /// How many barriers each rank has passed, and which partners it has told of the next, and seen there.
    ranks: [(u8, [bool; RANKS], [bool; RANKS]); RANKS],
    arrived: [[u8; RANKS]; RANKS],
}

/// The counts have two bits, so they wrap around twice.
fn barriers(has_come: fn(u8, u8) -> bool) -> Result<(), &'static str> {
    const BARRIERS: u8 = 9;
    let next = |state: &Counts| {
        let mut following = Vec::new();
        for (me, &(passed, told, seen)) in state
            .ranks
            .iter()
            .enumerate()
            .filter(|it| it.1.0 < BARRIERS)
        {
            let count = (passed + 1) % 4;
            for peer in peers(me) {
                let mut it = state.clone();
                if !told[peer] {
                    (it.ranks[me].1[peer], it.arrived[peer][me]) = (true, count);
                } else if !seen[peer] && has_come(state.arrived[me][peer], count) {
                    if state.ranks[peer].0 < passed {
                        return Err("passed too early");
                    }
                    it.ranks[me].2[peer] = true;
                } else {
                    continue;
                }
                following.push(it);
            }
            if peers(me).all(|peer| seen[peer]) {
                following.push(state.clone());
                following.last_mut().unwrap().ranks[me] =
                    (passed + 1, [false; RANKS], [false; RANKS]);
            }
        }
        Ok(following)
    };
    explore(Counts::default(), next, |state| {
        state.ranks.iter().all(|it| it.0 == BARRIERS)
    })
}

#[test]
fn a_barrier_holds_when_its_count_wraps_around() {
    assert_eq!(
        barriers(|arrived, count| arrived.wrapping_sub(count) % 4 < 2),
        Ok(())
    );
    assert!(barriers(|arrived, count| arrived >= count).is_err());
    assert_eq!(barriers(|arrived, count| arrived == count), Err("stuck"));
}
