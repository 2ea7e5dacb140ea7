//! Where to listen, and which addresses to give out.

use std::{
    fmt, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs},
};

use socket2::{Domain, SockRef, Socket, Type};

use crate::{Error, Result, process::CloseOnFork};

/// A host name or address with a port.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Endpoint {
    pub host: String,
    pub port: u16,
}

impl Endpoint {
    /// Reads `host:port`, `[v6]:port` or, given a port from elsewhere, a bare host.
    pub fn parse(name: &'static str, text: &str, default_port: Option<u16>) -> Result<Self> {
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if host.ends_with(']') || !host.contains(':') => {
                (host, port.parse().ok())
            }
            _ => (text, default_port),
        };
        let host = host
            .strip_prefix('[')
            .and_then(|host| host.strip_suffix(']'))
            .unwrap_or(host);
        match port {
            _ if !can_be_a_host(host) => Err(Error::setting(
                name,
                format!("{text:?} cannot be the name or the address of one host"),
            )),
            Some(port @ 1..) => Ok(Self {
                host: host.into(),
                port,
            }),
            _ => Err(Error::setting(
                name,
                format!("{text:?} needs a host and a port, as in node1:29500 or [::1]:29500"),
            )),
        }
    }

    pub fn list(endpoints: &[Self]) -> String {
        endpoints
            .iter()
            .map(Self::to_string)
            .collect::<Vec<_>>()
            .join(" or ")
    }

    pub fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        Ok((self.host.as_str(), self.port).to_socket_addrs()?.collect())
    }

    /// The loopback address that the host spells out, as a number or as a name for loopback. A
    /// machine's own name does not count, even though `/etc/hosts` often maps it to 127.0.1.1:
    /// other machines resolve it differently.
    pub fn loopback(&self) -> Option<IpAddr> {
        let host = self.host.to_ascii_lowercase();
        let host = host.trim_end_matches('.');
        if host == "localhost" || host.ends_with(".localhost") {
            return Some(Ipv4Addr::LOCALHOST.into());
        }
        // Such as `127.1`, `::ffff:127.0.0.1`, `localhost.localdomain` and `ip6-loopback`.
        let is_number = host.contains(':') || !host.contains(char::is_alphabetic);
        let is_spelt = is_number || host.contains("localhost") || host.contains("loopback");
        let addresses = is_spelt.then(|| self.resolve().ok())??;
        let ips = Vec::from_iter(addresses.iter().map(|it| it.ip().to_canonical()));
        let lowest = ips.iter().min().copied();
        lowest.filter(|_| ips.iter().all(IpAddr::is_loopback))
    }
}

/// Whether the text is an address, or a name that could be looked up.
fn can_be_a_host(text: &str) -> bool {
    let is_label = |label: &str| {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        (1..=63).contains(&label.len()) && label.bytes().all(is_allowed)
    };
    let name = text.strip_suffix('.').unwrap_or(text);
    let without_zone = text.split('%').next().unwrap_or(text);
    without_zone.parse::<Ipv6Addr>().is_ok() || name.len() <= 253 && name.split('.').all(is_label)
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

/// Who can reach a listener.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Scope {
    Loopback(IpAddr),
    Network,
}

impl Scope {
    pub const LOCAL: Self = Self::Loopback(IpAddr::V4(Ipv4Addr::LOCALHOST));
}

/// Holds a free port without listening. Only a socket of the same user can share it.
pub(crate) struct Reservation {
    pub port: u16,
    _socket: Socket,
}

impl Reservation {
    pub fn new(scope: Scope) -> Result<Self> {
        let reserve = || {
            let socket = bind(scope, 0, false)?;
            // Set only now, or the system could pick a port that another launch holds.
            socket.set_reuse_port(true)?;
            let address = socket
                .local_addr()?
                .as_socket()
                .ok_or(io::ErrorKind::InvalidData)?;
            io::Result::Ok(Self {
                port: address.port(),
                _socket: socket,
            })
        };
        reserve().map_err(Error::io("reserve a port"))
    }
}

/// A socket that listens, and that no forked child keeps open.
pub(crate) struct Port {
    pub(super) close_on_fork: CloseOnFork,
    pub(super) socket: TcpListener,
    pub address: SocketAddr,
}

impl Port {
    /// Listens on `number`, or on a free one for 0. `reserved` says that a [`Reservation`] holds it.
    pub fn bind(scope: Scope, number: u16, reserved: bool) -> io::Result<Self> {
        Self::adopt(bind(scope, number, reserved)?.into())
    }

    /// Listens on a free port.
    pub fn any(scope: Scope) -> Result<Self> {
        Self::bind(scope, 0, false).map_err(Error::io("listen for the other ranks"))
    }

    pub fn adopt(socket: TcpListener) -> io::Result<Self> {
        // Every rank may call at once.
        SockRef::from(&socket).listen(i32::MAX)?;
        socket.set_nonblocking(true)?;
        Ok(Self {
            close_on_fork: CloseOnFork::new(&socket),
            address: socket.local_addr()?,
            socket,
        })
    }

    pub fn scope(&self) -> Scope {
        match self.address.ip().to_canonical() {
            ip if ip.is_loopback() => Scope::Loopback(ip),
            _ => Scope::Network,
        }
    }
}

fn bind(scope: Scope, port: u16, reserved: bool) -> io::Result<Socket> {
    let bind_to = |ip: IpAddr| {
        let address = SocketAddr::new(ip, port);
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        if ip == Ipv6Addr::UNSPECIFIED {
            socket.set_only_v6(false)?;
        }
        socket.set_reuse_address(port != 0)?;
        if reserved {
            socket.set_reuse_port(true)?;
        }
        socket.bind(&address.into())?;
        io::Result::Ok(socket)
    };
    match scope {
        Scope::Loopback(ip) => bind_to(ip),
        Scope::Network => {
            bind_to(Ipv6Addr::UNSPECIFIED.into()).or_else(|error| match error.kind() {
                io::ErrorKind::AddrInUse => Err(error),
                _ => bind_to(Ipv4Addr::UNSPECIFIED.into()),
            })
        }
    }
}

pub(crate) fn host_name() -> String {
    let system = rustix::system::uname();
    system.nodename().to_string_lossy().into_owned()
}

/// The addresses under which other hosts may reach this one, on all interfaces or on those in the
/// comma-separated `interfaces`.
pub(crate) fn reachable_addresses(interfaces: Option<&str>) -> Result<Vec<IpAddr>> {
    let found = if_addrs::get_if_addrs().map_err(Error::io("list the network interfaces"))?;
    let usable: Vec<_> = found
        .iter()
        .filter(|interface| !matches!(interface.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local()))
        .map(|interface| (interface.name.as_str(), interface.ip()))
        .collect();
    select(&usable, interfaces)
}

fn select(usable: &[(&str, IpAddr)], interfaces: Option<&str>) -> Result<Vec<IpAddr>> {
    let Some(interfaces) = interfaces else {
        // Loopback comes last, for launchers that count one machine as several hosts.
        let mut all: Vec<_> = usable.iter().map(|&(_, ip)| ip).collect();
        all.sort_by_key(IpAddr::is_loopback);
        return Ok(all);
    };
    let mut chosen = Vec::new();
    for wanted in interfaces.split(',').map(str::trim) {
        let before = chosen.len();
        chosen.extend(
            usable
                .iter()
                .filter(|(name, _)| *name == wanted)
                .map(|&(_, ip)| ip),
        );
        if chosen.len() == before {
            let list: Vec<_> = usable
                .iter()
                .map(|(name, ip)| format!("{name} ({ip})"))
                .collect();
            return Err(Error::setting(
                "GPUCOMM_SOCKET_IFNAME",
                format!(
                    "no interface {wanted:?} has an address; usable are {}",
                    list.join(", ")
                ),
            ));
        }
    }
    Ok(chosen)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endpoints_take_names_and_both_address_families() {
        let parse = |text, port| Endpoint::parse("X", text, port).map(|found| found.to_string());
        assert_eq!(parse("[::1]:29500", None).unwrap(), "[::1]:29500");
        assert_eq!(parse("node1:7", Some(9)).unwrap(), "node1:7");
        for host in ["::1", "[::1]"] {
            assert_eq!(parse(host, Some(9)).unwrap(), "[::1]:9");
        }
        for text in [
            "node1",
            ":7",
            "node1:0",
            "node1:65536",
            "[::1:7",
            "tcp://node1:7",
            "node1,node2:7",
            "node[1-2]:7",
            "node1\nnode2:7",
            "node..example:7",
            "$MASTER:7",
        ] {
            assert!(parse(text, None).is_err(), "{text}");
        }
        assert!(!can_be_a_host(&"n".repeat(64)));
        for text in ["job-0.my_job.svc.:7", "[fe80::1%eth0]:7", "10.0.0.1:7"] {
            assert_eq!(parse(text, None).unwrap(), text);
        }
    }

    #[test]
    fn loopback_is_known_however_it_is_spelt() {
        let loopback = |host| Endpoint::parse("X", host, Some(1)).unwrap().loopback();
        for host in ["LocalHost.", "job.localhost", "127.1", "::ffff:127.0.0.1"] {
            assert_eq!(loopback(host), Some(Ipv4Addr::LOCALHOST.into()), "{host}");
        }
        assert_eq!(loopback("0:0::1"), Some(Ipv6Addr::LOCALHOST.into()));
        assert_eq!([loopback("10.0.0.1"), loopback("node1")], [None, None]);
    }

    #[test]
    fn an_unknown_interface_is_answered_with_the_usable_ones() {
        let usable = [("lo", [127, 0, 0, 1].into()), ("ib0", [10, 0, 0, 1].into())];
        assert_eq!(select(&usable, Some("ib0")).unwrap(), [usable[1].1]);
        let error = select(&usable, Some("ib0,eth9")).unwrap_err().to_string();
        assert!(error.contains("\"eth9\"") && error.contains("lo (127.0.0.1), ib0 (10.0.0.1)"));
    }
}
