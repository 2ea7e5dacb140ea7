//! Sockets, host bridges and switches, worked out from the paths between devices.

use super::model::{PciPath, Topology, pairs};

pub(super) enum Node {
    Device(usize),
    /// Devices whose paths to each other go no farther than `reach`.
    Bridge {
        reach: PciPath,
        children: Vec<Node>,
    },
}

pub(super) struct Socket {
    pub title: String,
    /// "NUMA node 0, CPUs 0-31", as far as is known.
    pub detail: Vec<String>,
    pub children: Vec<Node>,
}

impl Node {
    pub(super) fn contains(&self, device: usize) -> bool {
        match self {
            Self::Device(own) => *own == device,
            Self::Bridge { children, .. } => children.iter().any(|child| child.contains(device)),
        }
    }
}

pub(super) fn bridge_name(reach: PciPath) -> &'static str {
    if reach.is_slow() {
        "Host bridge"
    } else {
        "PCIe switch"
    }
}

pub(super) fn sockets(topology: &Topology) -> Vec<Socket> {
    let all: Vec<_> = (0..topology.devices.len()).collect();
    let mut groups = clusters(topology, &all, PciPath::HostBridges);
    join_by_affinity(topology, &mut groups);
    let known = |group: &[usize]| {
        group
            .iter()
            .map(|&i| &topology.devices[i])
            .find(|device| device.numa_node.is_some() || device.cpus.is_some())
    };
    groups.sort_by_key(|group| {
        known(group)
            .and_then(|device| device.numa_node)
            .unwrap_or(u32::MAX)
    });

    // On Grace, `nvidia-smi` puts SYS between any two host bridges, so it proves no socket.
    let is_far = |gpu, nic| topology.link(gpu, nic).pci == Some(PciPath::Sockets);
    let is_adrift = |group: &mut Vec<usize>| known(group).is_none();
    let all_far = (topology.gpus()).all(|gpu| topology.nics().all(|nic| is_far(gpu, nic)));
    let placed = groups.iter().filter(|group| known(group).is_some()).count();
    if all_far && placed > 1 {
        let adrift = Vec::from_iter(groups.extract_if(.., is_adrift).flatten());
        groups.extend((!adrift.is_empty()).then_some(adrift));
    }

    let socket = |(number, group): (usize, &Vec<usize>)| {
        let node = known(group).and_then(|device| device.numa_node);
        let cpus = known(group).and_then(|device| device.cpus.as_ref());
        let detail = [
            node.map(|node| format!("NUMA node {node}")),
            cpus.map(|cpus| format!("CPUs {cpus}")),
        ];
        Socket {
            title: match all_far && placed > 1 && known(group).is_none() {
                true => "Socket not known".into(),
                false => format!("Socket {number}"),
            },
            detail: detail.into_iter().flatten().collect(),
            children: nest(
                topology,
                group,
                &[PciPath::HostBridge, PciPath::Switches, PciPath::Switch],
            ),
        }
    };
    groups.iter().enumerate().map(socket).collect()
}

/// A level that would hold one thing is left out: the paths prove nothing about it.
fn nest(topology: &Topology, devices: &[usize], levels: &[PciPath]) -> Vec<Node> {
    let Some((&reach, nearer)) = levels.split_first() else {
        return devices.iter().copied().map(Node::Device).collect();
    };
    let node = |cluster: Vec<usize>| match <[Node; 1]>::try_from(nest(topology, &cluster, nearer)) {
        Ok([only]) => only,
        Err(children) => Node::Bridge { reach, children },
    };
    clusters(topology, devices, reach)
        .into_iter()
        .map(node)
        .collect()
}

/// The connected parts of `devices` under paths no longer than `reach`, each in ascending order.
fn clusters(topology: &Topology, devices: &[usize], reach: PciPath) -> Vec<Vec<usize>> {
    let mut left = devices.to_vec();
    let mut clusters = Vec::new();
    while !left.is_empty() {
        let mut cluster = vec![left.remove(0)];
        let mut next = 0;
        while let Some(&member) = cluster.get(next) {
            let near = |other: &mut usize| {
                topology
                    .link(member, *other)
                    .pci
                    .is_some_and(|path| path <= reach)
            };
            cluster.extend(left.extract_if(.., near));
            next += 1;
        }
        cluster.sort_unstable();
        clusters.push(cluster);
    }
    clusters
}

/// NVLinks hide the PCIe path between GPUs. The same CPUs then put them on one socket, unless
/// some path says otherwise.
fn join_by_affinity(topology: &Topology, groups: &mut Vec<Vec<usize>>) {
    let affinity = |i: usize| (topology.devices[i].numa_node, &topology.devices[i].cpus);
    for (a, b) in pairs(groups.len()) {
        let mut across = groups[a]
            .iter()
            .flat_map(|&x| groups[b].iter().map(move |&y| (x, y)));
        let apart = across
            .clone()
            .any(|(x, y)| topology.link(x, y).pci.is_some());
        if !apart && across.any(|(x, y)| affinity(x) == affinity(y)) {
            let moved = std::mem::take(&mut groups[b]);
            groups[a].extend(moved);
            groups[a].sort_unstable();
        }
    }
    groups.retain(|group| !group.is_empty());
}
