//! The collectives. Each rank sends what it has to all, and works out its own part of the result.

use std::ffi::c_int;
use std::pin::pin;
use std::sync::Arc;

use super::communicator::Communicator;
use super::config::{self, Versioned};
use super::group::{self, Role};
use super::link::Link;
use super::reduction::{self, Reduction};
use super::{INVALID_ARGUMENT, call_since};
use crate::cuda::stream::Handle;
use crate::ffi::{Result, Status, ensure};
use crate::mail;
use crate::memory::{self, Address};
use crate::settings::Version;
use crate::task::{self, Task};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Pattern {
    AllReduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    AllGather,
    AlltoAll,
    Gather,
    Scatter,
}

impl Pattern {
    /// How many blocks of `count` elements a rank sends and receives.
    fn blocks(self, ranks: usize, is_root: bool) -> (usize, usize) {
        let at_root = usize::from(is_root);
        match self {
            Self::AllReduce => (1, 1),
            Self::Reduce => (1, at_root),
            Self::ReduceScatter => (ranks, 1),
            Self::Broadcast => (at_root, 1),
            Self::AllGather => (1, ranks),
            Self::AlltoAll => (ranks, ranks),
            Self::Gather => (1, at_root * ranks),
            Self::Scatter => (at_root * ranks, 1),
        }
    }
}

/// A call's arguments as C gave them.
struct Arguments {
    send: Address,
    receive: Address,
    count: usize,
    element: c_int,
    operator: Option<c_int>,
    root: Option<c_int>,
    communicator: usize,
    stream: Handle,
}

struct Collective {
    pattern: Pattern,
    /// All that the ranks must agree on.
    label: String,
    communicator: Arc<Communicator>,
    send: (Address, usize),
    receive: (Address, usize),
    block: usize,
    root: usize,
    reduction: Option<Reduction>,
}

impl Collective {
    fn new(pattern: Pattern, call: &Arguments) -> Result<Self> {
        let communicator = Communicator::active(call.communicator)?;
        let element = reduction::element(call.element)?;
        let reduction = call
            .operator
            .map(|code| Reduction::new(code, element, &communicator))
            .transpose()?;
        let root = call
            .root
            .map(|root| communicator.check_rank(root))
            .transpose()?;
        let mut block = call.count.saturating_mul(element.size());
        if let (Some(reduction), 1) = (&reduction, communicator.size()) {
            block = reduction.written_alone(block)?;
        }
        let (sent, received) =
            pattern.blocks(communicator.size(), root == Some(communicator.rank()));

        let mut label = format!("nccl{pattern:?} of {} {element:?}", call.count);
        label.extend(
            reduction
                .iter()
                .map(|reduction| format!(" with {}", reduction.name)),
        );
        label.extend(root.map(|root| format!(" at root {root}")));
        let this = Self {
            pattern,
            label,
            communicator,
            send: (call.send, block.saturating_mul(sent)),
            receive: (call.receive, block.saturating_mul(received)),
            block,
            root: root.unwrap_or(0),
            reduction,
        };
        this.check_buffers().map(|()| this)
    }

    fn check_buffers(&self) -> Result {
        let ((send, sent), (receive, received)) = (self.send, self.receive);
        self.communicator.check_buffer(send, sent)?;
        self.communicator.check_buffer(receive, received)?;
        let apart =
            sent == 0 || received == 0 || send + sent <= receive || receive + received <= send;
        let own = self.communicator.rank() * self.block;
        let in_place = match self.pattern {
            Pattern::AllReduce | Pattern::Reduce | Pattern::Broadcast => send == receive,
            Pattern::AllGather | Pattern::Gather => send == receive.wrapping_add(own),
            Pattern::ReduceScatter | Pattern::Scatter => receive == send.wrapping_add(own),
            Pattern::AlltoAll => false,
        };
        ensure!(
            apart || in_place,
            INVALID_ARGUMENT,
            "the buffers overlap, and not in the way that means in place"
        );
        Ok(())
    }

    /// Gives every rank's part, or `None` if a rank was revoked first. Such a rank's kernel passes on
    /// what it has, so its peers finish too, with no result and no error.
    async fn exchange(&self, mine: Vec<u8>) -> Result<Option<Vec<Vec<u8>>>> {
        let communicator = &self.communicator;
        let abandoned = communicator.next("abandoned", "");
        let mut is_abandoned = pin!(mail::raised(abandoned));
        let mut parts = pin!(communicator.device.exchange(&self.label, mine));
        task::until(|| match task::poll(parts.as_mut()) {
            _ if task::poll(is_abandoned.as_mut()).is_some() => Some(Ok(None)),
            None if communicator.is_revoked() => Some(mail::raise(abandoned).map(|()| None)),
            parts => parts.map(|parts| parts.map(Some)),
        })
        .await
    }

    fn links(&self) -> Vec<Link> {
        let (rank, peers) = (self.communicator.rank(), 0..self.communicator.size());
        let (to_all, from_all) = (peers.clone().map(Link::To), peers.map(Link::From));
        match self.pattern {
            Pattern::AlltoAll => to_all.chain(from_all).collect(),
            Pattern::Gather if rank == self.root => from_all.collect(),
            Pattern::Gather => vec![Link::To(self.root)],
            Pattern::Scatter if rank == self.root => to_all.collect(),
            Pattern::Scatter => vec![Link::From(self.root)],
            _ => vec![Link::Ring],
        }
    }

    async fn run(self: Arc<Self>) -> Result {
        let mut mine = memory::read(self.send.0, self.send.1)?;
        if let Some(reduction) = &self.reduction {
            reduction.prepare(&mut mine)?;
        }
        let Some(parts) = self.exchange(mine).await? else {
            return Ok(());
        };
        // A GPU may read its input until the very end.
        memory::check(self.send.0, self.send.1)?;
        if self.receive.1 == 0 {
            return Ok(());
        }
        let start = match self.pattern {
            Pattern::ReduceScatter | Pattern::AlltoAll | Pattern::Scatter => {
                self.communicator.rank() * self.block
            }
            _ => 0,
        };
        let senders = match self.pattern {
            Pattern::Broadcast | Pattern::Scatter => &parts[self.root..=self.root],
            _ => &parts[..],
        };
        let blocks: Vec<_> = senders
            .iter()
            .map(|part| &part[start..][..self.block])
            .collect();
        let result = match &self.reduction {
            Some(reduction) => reduction.finish(blocks),
            None => blocks.concat(),
        };
        memory::write(self.receive.0, &result)
    }
}

fn issue(
    name: &'static str,
    pattern: Pattern,
    call: Arguments,
    config: Option<Versioned>,
) -> Status {
    let first = match pattern {
        _ if config.is_some() => Version(2, 31, 0),
        Pattern::AlltoAll | Pattern::Gather | Pattern::Scatter => Version(2, 28, 3),
        _ => Version(2, 0, 0),
    };
    call_since(first, name, || {
        let collective = Arc::new(Collective::new(pattern, &call)?);
        let event = config.as_ref().map_or(Ok(None), config::launch_event)?;
        // NCCL drops an empty collective without meeting the other ranks.
        if call.count == 0 {
            return Ok(());
        }
        let (communicator, links) = (collective.communicator.clone(), collective.links());
        let task = Task::new(name, move || collective.clone().run());
        group::launch(
            &communicator,
            call.stream,
            Role::Ordered,
            links,
            task,
            event,
        )
    })
}

/// Exports each collective, and its form that takes a configuration.
macro_rules! collectives {
    ($($pattern:ident: $plain:ident $configured:ident ($($extra:ident)*))*) => {$(
        collectives!(@one $pattern $plain ($($extra)*) ());
        collectives!(@one $pattern $configured ($($extra)*) (config));
    )*};
    (@one $pattern:ident $name:ident ($($extra:ident)*) ($($config:ident)?)) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name(
            send: Address, receive: Address, count: usize, element: c_int, $($extra: c_int,)*
            communicator: usize, stream: Handle, $($config: Versioned)?
        ) -> Status {
            #[allow(unused_mut)]
            let mut call = Arguments {
                send, receive, count, element, operator: None, root: None, communicator, stream,
            };
            $(call.$extra = Some($extra);)*
            issue(stringify!($name), Pattern::$pattern, call, None$(.or(Some($config)))?)
        }
    };
}

collectives! {
    AllReduce: ncclAllReduce ncclAllReduceConfig (operator)
    Reduce: ncclReduce ncclReduceConfig (operator root)
    ReduceScatter: ncclReduceScatter ncclReduceScatterConfig (operator)
    Broadcast: ncclBroadcast ncclBroadcastConfig (root)
    AllGather: ncclAllGather ncclAllGatherConfig ()
    AlltoAll: ncclAlltoAll ncclAlltoAllConfig ()
    Gather: ncclGather ncclGatherConfig (root)
    Scatter: ncclScatter ncclScatterConfig (root)
}

#[unsafe(no_mangle)]
extern "C" fn ncclBcast(
    buffer: Address,
    count: usize,
    element: c_int,
    root: c_int,
    communicator: usize,
    stream: Handle,
) -> Status {
    ncclBroadcast(buffer, buffer, count, element, root, communicator, stream)
}
