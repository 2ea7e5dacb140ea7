//! Hosts on one switch, whose cables can be cut so that packets vanish with no reset.

use std::fs;

use tempfile::NamedTempFile;

use super::{Host, Program, Running};

pub struct Switch {
    switch: Host,
    pub hosts: Vec<Host>,
    /// The `/etc/hosts` of them all.
    pub names: NamedTempFile,
}

impl Switch {
    pub fn new(count: usize) -> Self {
        let names = NamedTempFile::new().unwrap();
        fs::write(&names, "127.0.0.1 localhost\n10.7.0.1 host0\n").unwrap();
        let switch = Host::new("switch", names.path());
        switch.shell("ip link add name bridge up type bridge");
        let plug = |number: usize| {
            let host = Host::new(&format!("host{number}"), names.path());
            switch.shell(&format!(
                "ip link add cable{number} master bridge up type veth peer name eth0 netns {}",
                host.id()
            ));
            host.shell(&format!(
                "ip address add 10.7.0.{}/24 dev eth0; ip link set eth0 up",
                number + 1
            ));
            host
        };
        let hosts = (0..count).map(plug).collect();
        Self {
            switch,
            hosts,
            names,
        }
    }

    pub fn cut_off(&self, host: usize) {
        (self.switch).shell(&format!("ip link set cable{host} nomaster"));
    }

    pub fn mend(&self, host: usize) {
        (self.switch).shell(&format!("ip link set cable{host} master bridge"));
    }

    /// Starts so many ranks on each host, and returns when all have printed `UP`.
    pub fn start(&self, program: &Program, counts: &[usize], timeout: u64) -> Vec<Running> {
        let places = counts.iter().zip(&self.hosts);
        let places = Vec::from_iter(places.flat_map(|(&count, host)| vec![host; count]));
        let start = |(rank, host): (usize, &&Host)| {
            let mut command = host.enter();
            command.envs(super::plain_variables(rank, places.len(), "host0:29500"));
            program.start_under(command.env("GPUCOMM_TIMEOUT", timeout.to_string()))
        };
        let ranks = Vec::from_iter(places.iter().enumerate().map(start));
        ranks.iter().for_each(|rank| rank.await_output("UP"));
        ranks
    }
}
