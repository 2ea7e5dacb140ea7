//! What members and the hub say to each other. All ranks here are ranks of the job.

use std::{collections::BTreeMap, fmt, time::Duration};

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

pub(crate) use super::failure::ChannelId;
use super::{Failure, Waiter, failure::Overdue};
use crate::{
    operation::{Direction, Memory, Operation},
    recovery::Note,
};

/// The channel of the job's own collectives.
pub(crate) const JOB_CHANNEL: ChannelId = 0;

/// The largest value that one rank can contribute to an exchange.
pub(crate) const VALUE_LIMIT: usize = 1 << 20;

/// The limit for the values of all ranks together.
pub(crate) const TOTAL_LIMIT: usize = 64 << 20;

/// Ends a message about a rank that is silent, and so cannot agree to a release.
pub(crate) const STAYS_HELD: &str =
    ", so GPU work that waits for it stays held until it answers or the survivors go on without it";

/// How long members have to send their histories.
pub(crate) const INQUIRY: Duration = Duration::from_millis(1500);

/// Of each channel's departures, every member hears of the first so many. A later one is told only
/// where it changes something, or the end of a job would take a message for each pair of ranks.
pub(crate) const HERALDED: usize = 16;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Message {
    ToHub(ToHub),
    ToMember(ToMember),
    /// From a rank that has lost the hub.
    JobFailed(Failure),
    Recovery(Note),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum ToHub {
    /// Precedes all else about a channel. `members` is `None` for the whole job in order.
    Open {
        channel: ChannelId,
        kind: String,
        name: String,
        members: Option<Vec<usize>>,
    },
    About(ChannelId, Update),
    /// Fails every channel.
    Fail(Failure),
    /// No failure among the first so many that the hub has sent here holds GPU work of which the
    /// program has not been told.
    Acknowledge(u64),
    /// Asks to let the GPU work that failures hold run on. The number counts this rank's requests.
    AskRelease(u64),
    /// If the rank `is_exposed`, releases go on waiting for it until its process has ended.
    Goodbye {
        is_exposed: bool,
    },
}

/// News from one member of a channel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Update {
    /// A member's part of an exchange.
    Contribute {
        number: u64,
        call: Call,
        value: Result<ByteBuf, TooLarge>,
    },
    /// Claims a collective that was not predicted, and waits at its gate with `ticket`.
    Collective {
        ticket: u64,
        number: u64,
        call: Call,
    },
    /// Claims halves of transfers in the same way, each with a count of its own.
    Transfers {
        ticket: u64,
        call: Call,
        halves: Vec<(Transfer, usize)>,
    },
    /// Answers `Ask` with the calls that were made, and promises to claim the others.
    Answers(Vec<(Place, Option<Call>)>),
    Progress(Progress),
    Rename(String),
    /// For how long the member lets another stay behind, if that is not the job's deadline.
    Patience(Option<Duration>),
    /// Whether the member's GPU work or call on the channel has stood still for much of the deadline.
    Stuck(bool),
    /// Answers `Inquire`, straight after a `Progress`.
    History {
        records: Vec<Record>,
        /// The member's longest wait at present, on any channel.
        waits_in: Option<String>,
    },
    Overdue(Overdue),
    Fail(Failure),
    Leave(Departure),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum ToMember {
    About(ChannelId, Notice),
    /// Fails every channel. Those that the culprit holds up through others come with the chain.
    JobFailed(Failure, Vec<(ChannelId, Vec<Waiter>)>),
    /// Answers `AskRelease`, once no rank can take the unfinished data for a result.
    Release(u64),
    /// Answers `Goodbye`.
    Farewell,
}

/// News for the members of a channel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Notice {
    /// The number of an exchange, and its result.
    Gathered(u64, Result<Vec<ByteBuf>, TooLarge>),
    /// The claim with this ticket can meet no other call.
    Cleared(u64),
    /// What has the member called there?
    Ask(Vec<Place>),
    Inquire,
    Failed(Failure),
    /// Also goes to the rank that left, which may then forget the channel.
    Left(usize, Departure),
}

/// A call's place in its series.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Place {
    Collective(u64),
    Transfer(Transfer),
}

/// The `index`-th transfer from one rank to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Transfer {
    pub from: usize,
    pub to: usize,
    pub index: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct TooLarge {
    pub bytes: usize,
    pub limit: usize,
}

impl TooLarge {
    pub fn check(bytes: usize, limit: usize) -> Result<(), Self> {
        (bytes <= limit).then_some(()).ok_or(Self { bytes, limit })
    }
}

/// How much a member has issued on a channel.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub collectives: u64,
    pub transfers: BTreeMap<usize, Traffic>,
}

impl Progress {
    pub fn with(&self, peer: usize) -> Traffic {
        self.transfers.get(&peer).copied().unwrap_or_default()
    }

    /// Whether the member `rank`, with this progress, has issued what `peer` has yet to match.
    pub fn is_ahead(&self, rank: usize, peer: usize, theirs: &Self) -> bool {
        self.collectives > theirs.collectives || self.with(peer).exceeds(theirs.with(rank))
    }
}

/// The transfers that a member has issued towards one peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Traffic {
    pub sent: u64,
    pub received: u64,
    /// One-sided signals, which need not be waited for.
    pub signalled: u64,
    pub awaited: u64,
}

impl Traffic {
    /// Whether some of these transfers have no counterpart among the peer's.
    pub fn exceeds(self, peer: Self) -> bool {
        self.sent > peer.received || self.received > peer.sent || self.awaited > peer.signalled
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Departure {
    pub progress: Progress,
    /// False if the process exited with the channel open, and perhaps with work in flight.
    pub drained: bool,
    /// The failure elsewhere that made this rank give up.
    pub cause: Option<Failure>,
}

/// An [`Operation`] that can be sent.
pub(crate) type Call = Operation<String>;

impl From<Operation> for Call {
    fn from(operation: Operation) -> Self {
        Self {
            name: operation.name.into(),
            count: operation.count,
            dtype: operation.dtype.into(),
            op: operation.op.into(),
            root: operation.root,
            others_in_group: operation.others_in_group,
            memory: operation.memory,
        }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = format!("{} {}", self.count, self.dtype);
        let root = (self.root).map_or(String::new(), |root| format!("root {root}"));
        let group = match self.others_in_group {
            0 => String::new(),
            others => format!("in a group of {}", others + 1),
        };
        let memory = self.memory.to_string();
        let mut arguments = vec![size.trim_end(), &self.op, &root, &memory, &group];
        arguments.retain(|&argument| !matches!(argument, "" | "0"));
        match arguments.is_empty() {
            true => f.write_str(&self.name),
            false => write!(f, "{}({})", self.name, arguments.join(", ")),
        }
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Any => Ok(()),
            Self::Heap([src, dst]) => write!(f, "from heap offset {src} to {dst}"),
            Self::Windows(places) => {
                let named = ["from", "to"].iter().zip(places).filter(|(_, it)| it.0 > 0);
                let named =
                    named.map(|(way, (window, at))| format!("{way} byte {at} of window {window}"));
                f.write_str(&Vec::from_iter(named).join(" "))
            }
            Self::Route(name) => write!(f, "through a Peer, with route and buffers {name:016x}"),
            Self::Bucket { index, set, layout } => {
                write!(
                    f,
                    "bucket {index} of Buckets {set} with layout {layout:016x}"
                )
            }
        }
    }
}

/// One of a member's last operations.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Record {
    pub step: Step,
    pub call: Call,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Step {
    Collective(u64),
    Transfer(Direction, usize),
}

impl Record {
    pub fn list(records: &[Self]) -> String {
        match records {
            [] => "none".into(),
            _ => Vec::from_iter(records.iter().map(Self::to_string)).join(", "),
        }
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.step {
            Step::Collective(number) => write!(f, "#{number} {}", self.call),
            Step::Transfer(Direction::Send, peer) => write!(f, "{} to {peer}", self.call),
            Step::Transfer(Direction::Receive, peer) => write!(f, "{} from {peer}", self.call),
        }
    }
}
