//! Meeting at an address that rank 0 picks, and posts through the launcher's channel.

use std::{
    fmt,
    net::{IpAddr, SocketAddr, TcpStream},
    sync::mpsc,
    thread,
    time::Duration,
};

use parking_lot::Mutex;

use crate::{
    Error, Placement, Result,
    control::{self, Joined, Participant},
    net::{self, Credentials, Endpoint, Port, Reservation, Scope},
};

/// With this many IPv6 addresses, the text still fits PMI's 1024 bytes.
const MOST_ADDRESSES: usize = 16;

/// What rank 0 tells the others. Its text has no space and no `=`, which PMI cannot carry.
#[derive(Clone)]
struct RootInfo {
    credentials: Credentials,
    port: u16,
    addresses: Vec<IpAddr>,
}

impl RootInfo {
    fn parse(text: &str) -> Option<Self> {
        let [name, token, port, addresses] = text.split('/').collect::<Vec<_>>()[..] else {
            return None;
        };
        Some(Self {
            credentials: Credentials::new(name.into(), token.into()),
            port: port.parse().ok()?,
            addresses: addresses
                .split(',')
                .map(|ip| ip.parse().ok())
                .collect::<Option<_>>()?,
        })
    }
}

impl fmt::Display for RootInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Credentials { name, token, .. } = &self.credentials;
        let addresses: Vec<_> = self.addresses.iter().map(IpAddr::to_string).collect();
        write!(f, "{name}/{token}/{}/{}", self.port, addresses.join(","))
    }
}

/// Whether a rank 0 waits at any address in what it has posted.
pub(super) fn is_awaited(posted: &str) -> bool {
    let Some(root) = RootInfo::parse(posted) else {
        return false;
    };
    let (sender, answers) = mpsc::channel();
    for ip in root.addresses {
        let (address, sender) = (SocketAddr::new(ip, root.port), sender.clone());
        // An address that leads nowhere must not delay the others.
        let _ = thread::Builder::new().spawn(move || {
            sender.send(TcpStream::connect_timeout(&address, Duration::from_secs(3)).is_ok())
        });
    }
    drop(sender);
    answers.iter().any(|is_open| is_open)
}

/// Passes a text from rank 0, which gives one, to all ranks.
pub(super) trait Store {
    fn share(&self, text: Option<String>, participant: Participant) -> Result<String>;
}

/// The launcher's channel is used once. Later jobs of this process meet at the same port, so
/// NVSHMEM or MPI can have the channel, and close it. The channel carries a new secret too, unless
/// the ranks have one.
pub(super) fn meet(
    store: &dyn Store,
    secret: Option<String>,
    placement: &Placement,
    interfaces: Option<&str>,
    participant: Participant,
) -> Result<Joined> {
    static SHARED: Mutex<Option<(RootInfo, Option<Reservation>)>> = Mutex::new(None);

    let scope = if placement.is_on_one_host() {
        Scope::LOCAL
    } else {
        Scope::Network
    };
    let listen =
        |port| Port::bind(scope, port, true).map_err(Error::io("listen for the other ranks"));
    let mut shared = SHARED.lock();
    let (root, listener) = match &*shared {
        Some((root, reservation)) => (
            root.clone(),
            reservation
                .as_ref()
                .map(|held| listen(held.port))
                .transpose()?,
        ),
        None if participant.rank == 0 => {
            let reservation = Reservation::new(scope)?;
            let listener = listen(reservation.port)?;
            let mut addresses = match scope {
                Scope::Loopback(ip) => vec![ip],
                Scope::Network => net::reachable_addresses(interfaces)?,
            };
            addresses.truncate(MOST_ADDRESSES);
            let mut credentials = Credentials::random()?;
            if secret.is_some() {
                credentials.token.clear();
            }
            let root = RootInfo {
                credentials,
                port: reservation.port,
                addresses,
            };
            store.share(Some(root.to_string()), participant)?;
            *shared = Some((root.clone(), Some(reservation)));
            (root, Some(listener))
        }
        None => {
            let root = RootInfo::parse(&store.share(None, participant)?).ok_or_else(|| {
                Error::Launcher {
                    channel: "the launcher",
                    problem: "rank 0 posted an address that this version cannot read".into(),
                }
            })?;
            *shared = Some((root.clone(), None));
            (root, None)
        }
    };
    drop(shared);

    let RootInfo {
        mut credentials,
        port,
        addresses,
    } = root;
    credentials.token = secret.unwrap_or(credentials.token);
    let endpoints: Vec<_> = addresses
        .iter()
        .map(|ip| Endpoint {
            host: ip.to_string(),
            port,
        })
        .collect();
    match listener {
        Some(port) => control::serve(participant, port, Endpoint::list(&endpoints), &credentials),
        None => control::connect(participant, &endpoints, scope, &credentials),
    }
}
