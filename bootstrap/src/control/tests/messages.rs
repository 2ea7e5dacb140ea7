//! Seeded property tests of the messages, and of the hub under any sequence of them.

use std::time::Duration;

use fastrand::Rng;
use serde_bytes::ByteBuf;

use crate::{
    control::{
        Failure,
        failure::Overdue,
        hub::Hub,
        message::{
            Call, Departure, Message, Notice, Place, Progress, Record, Step, ToHub, ToMember,
            TooLarge, Traffic, Transfer, Update,
        },
    },
    net::Frame,
};

const SIZE: usize = 3;
const LIMIT: usize = 1 << 16;

/// A rank of the job, or now and then one far outside it.
fn rank(random: &mut Rng) -> usize {
    if random.u8(..10) == 0 {
        usize::MAX - random.usize(..2)
    } else {
        random.usize(..SIZE)
    }
}

fn ranks(random: &mut Rng) -> Vec<usize> {
    (0..random.usize(..5)).map(|_| rank(random)).collect()
}

fn call(random: &mut Rng) -> Call {
    let name = random
        .choice(["barrier", "barrier", "barrier", "é"])
        .unwrap()
        .into();
    Call {
        name,
        root: (random.u8(..10) == 0).then(|| rank(random)),
        ..Call::default()
    }
}

fn progress(random: &mut Rng) -> Progress {
    let traffic = Traffic {
        sent: random.u64(..3),
        received: random.u64(..3),
        signalled: random.u64(..3),
        awaited: random.u64(..3),
    };
    let transfers = ranks(random)
        .into_iter()
        .map(|peer| (peer, traffic))
        .collect();
    Progress {
        collectives: random.choice([0, 1, 2, u64::MAX]).unwrap(),
        transfers,
    }
}

fn update(random: &mut Rng) -> Update {
    let number = random.u64(1..3);
    let (from, to, index, ticket) = (rank(random), rank(random), number, random.u64(..));
    let transfer = Transfer { from, to, index };
    match random.u8(..16) {
        0 => Update::Transfers {
            ticket,
            call: call(random),
            halves: vec![(transfer, random.usize(..2)); random.usize(..3)],
        },
        6 | 7 => Update::Collective {
            ticket,
            number,
            call: call(random),
        },
        8 | 9 => {
            let places = [Place::Collective(number), Place::Transfer(transfer)];
            Update::Answers(
                places
                    .map(|it| (it, random.bool().then(|| call(random))))
                    .into(),
            )
        }
        1 => Update::Progress(progress(random)),
        2 => Update::History {
            records: vec![Record {
                step: Step::Collective(number),
                call: call(random),
            }],
            waits_in: random.bool().then(|| "a wait".into()),
        },
        3 => Update::Overdue(Overdue {
            what: "a wait".into(),
            after: Duration::from_nanos(random.u64(..)),
        }),
        4 => Update::Leave(Departure {
            progress: progress(random),
            drained: random.bool(),
            cause: None,
        }),
        5 => Update::Contribute {
            number,
            call: call(random),
            value: Err(TooLarge { bytes: 2, limit: 1 }),
        },
        _ => {
            let value = Ok(ByteBuf::from(vec![random.u8(..); random.usize(..300)]));
            Update::Contribute {
                number,
                call: call(random),
                value,
            }
        }
    }
}

fn message(random: &mut Rng) -> ToHub {
    let channel = random.u64(..3);
    match random.u8(..60) {
        0 => ToHub::Goodbye { is_exposed: false },
        1 => ToHub::Fail(Failure::rank(rank(random), "failed")),
        2 | 3 => ToHub::Acknowledge(random.u64(..3)),
        4 | 5 => ToHub::AskRelease(random.u64(..3)),
        6..14 => {
            let members = random.bool().then(|| ranks(random));
            ToHub::Open {
                channel,
                kind: "test".into(),
                name: "test".into(),
                members,
            }
        }
        _ => ToHub::About(channel, update(random)),
    }
}

#[test]
fn a_message_is_read_back_exactly_and_only_when_whole() {
    for seed in 0..2000 {
        let random = &mut Rng::with_seed(seed);
        let [first, second] = [(); 2].map(|()| message(random));
        let length = Frame::new(&first).bytes().len();
        let stream = [Frame::new(&first).bytes(), Frame::new(&second).bytes()].concat();
        let decode = |bytes| Frame::decode::<ToHub>(bytes, LIMIT).unwrap();
        assert_eq!(
            decode(&stream[..random.usize(..length)]),
            None,
            "seed {seed}"
        );
        assert_eq!(decode(&stream), Some((first, length)), "seed {seed}");
        assert_eq!(decode(&stream[length..]).unwrap().0, second, "seed {seed}");
    }
}

#[test]
fn damaged_messages_are_refused_or_stay_within_their_frame() {
    let mut refused = 0;
    for seed in 0..20_000 {
        let random = &mut Rng::with_seed(seed);
        let mut bytes = Frame::new(&message(random)).bytes().to_vec();
        for _ in 0..random.usize(1..6) {
            let at = random.usize(..bytes.len().min(24));
            bytes[at] = if random.bool() { 0xff } else { random.u8(..) };
        }
        let lengths = [
            Frame::decode::<ToHub>(&bytes, LIMIT).map(|found| found.map(|(_, length)| length)),
            Frame::decode::<ToMember>(&bytes, LIMIT).map(|found| found.map(|(_, length)| length)),
            Frame::decode::<Message>(&bytes, LIMIT).map(|found| found.map(|(_, length)| length)),
        ];
        refused += usize::from(lengths[0].is_err());
        assert!(
            lengths
                .into_iter()
                .flatten()
                .flatten()
                .all(|length| length <= bytes.len()),
            "seed {seed}"
        );
    }
    assert!(refused > 10_000);
}

#[test]
fn a_huge_count_inside_a_small_message_allocates_nothing_for_it() {
    let mut bytes = Frame::new(&(u64::MAX >> 1)).bytes().to_vec();
    assert!(Frame::decode::<Vec<ByteBuf>>(&bytes, LIMIT).is_err());
    bytes[..4].copy_from_slice(&(LIMIT as u32 + 1).to_le_bytes());
    assert!(Frame::decode::<u64>(&bytes[..4], LIMIT).is_err());
}

#[test]
fn no_sequence_of_messages_breaks_the_hub_or_fails_the_job_twice() {
    let mut gathered = 0;
    for seed in 0..2000 {
        let random = &mut Rng::with_seed(seed);
        let mut hub = Hub::new(SIZE, Duration::from_secs(1));
        for _ in 0..100 {
            match random.u8(..100) {
                0 => hub.lose(rank(random), "died"),
                1..8 => hub.tick(Duration::from_millis(700)),
                _ => hub.handle(rank(random), message(random)),
            }
        }
        let count = |is: fn(&ToMember) -> bool| {
            hub.outbox.iter().filter(|(_, message)| is(message)).count()
        };
        assert!(
            count(|message| matches!(message, ToMember::JobFailed(..))) <= SIZE,
            "seed {seed}"
        );
        gathered += count(|message| matches!(message, ToMember::About(_, Notice::Gathered(..))));
    }
    assert!(gathered > 0);
}
