//! Jobs across two hosts that are made of namespaces.

use std::{fs, process::Command};

use gpucomm_bootstrap::Job;
use tempfile::TempDir;

use crate::{
    launchers::{open_mpi, tool},
    support::*,
};

/// `alpha` and `beta` are joined by `eth4` (IPv4) and by `eth6` (IPv6). Before those, `alpha` lists
/// an address to which `beta`'s packets vanish, and one that `beta` has too, as with Docker.
struct Cluster {
    alpha: Host,
    beta: Host,
    folder: TempDir,
}

impl Cluster {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let hosts = folder.path().join("hosts");
        fs::write(
            &hosts,
            "127.0.0.1 localhost\n10.4.0.1 alpha\n10.4.0.2 beta\n",
        )
        .unwrap();
        let [alpha, beta] = ["alpha", "beta"].map(|name| Host::new(name, &hosts));
        for (host, number) in [(&alpha, 1), (&beta, 2)] {
            host.shell(&format!(
                "ip link add void type veth peer name docker0
                 ip address add 10.9.0.{number}/24 dev void
                 ip address add 172.17.0.1/16 dev docker0
                 ip link set void up; ip link set docker0 up"
            ));
        }
        for link in ["eth4", "eth6"] {
            alpha.shell(&format!(
                "ip link add {link} type veth peer name {link} netns {}",
                beta.id()
            ));
        }
        for (host, number) in [(&alpha, 1), (&beta, 2)] {
            host.shell(&format!(
                "ip address add 10.4.0.{number}/24 dev eth4
                 ip address add fd00::{number}/64 dev eth6 nodad
                 ip link set eth4 up; ip link set eth6 up"
            ));
        }
        beta.write_ssh(&folder.path().join("ssh"));
        Self {
            alpha,
            beta,
            folder,
        }
    }

    fn path(&self, name: &str) -> String {
        self.folder.path().join(name).display().to_string()
    }

    fn host_file(&self, text: &str) -> String {
        fs::write(self.path("machines"), text).unwrap();
        self.path("machines")
    }

    fn hydra(&self) -> Command {
        let mut command = self.alpha.enter();
        command.args([
            "mpiexec.hydra",
            "-launcher",
            "ssh",
            "-launcher-exec",
            &self.path("ssh"),
        ]);
        command.args(["-f", &self.host_file("alpha:2\nbeta:2\n"), "-n", "4"]);
        command
    }

    fn open_mpi(&self, mpirun: &str) -> Command {
        let inner = open_mpi(mpirun, "4");
        let mut command = self.alpha.enter();
        command.arg(mpirun).args(inner.get_args());
        command.args([
            "--hostfile",
            &self.host_file("alpha slots=2\nbeta slots=2\n"),
        ]);
        command.envs([
            ("OMPI_MCA_plm_rsh_agent", self.path("ssh")),
            ("PRTE_MCA_plm_ssh_agent", self.path("ssh")),
        ]);
        command.envs([
            ("OMPI_MCA_oob_tcp_if_include", "eth4"),
            ("PRTE_MCA_prte_if_include", "eth4"),
        ]);
        command.env("TMPDIR", "/dev/shm");
        command
    }

    /// Starts two ranks on each host, as Kubernetes would.
    fn pods(&self, program: &Program, master: &str) -> Vec<Running> {
        let start = |(rank, host): (usize, &Host)| {
            let mut pod = host.enter();
            pod.env("RANK", rank.to_string()).env("WORLD_SIZE", "4");
            program.start_under(pod.env("MASTER_ADDR", master).env("MASTER_PORT", "29500"))
        };
        [&self.alpha, &self.alpha, &self.beta, &self.beta]
            .into_iter()
            .enumerate()
            .map(start)
            .collect()
    }
}

fn merged(parts: impl IntoIterator<Item = Running>) -> Outcome {
    let merge = |first: Outcome, second: Outcome| Outcome {
        status: if first.status.success() {
            second.status
        } else {
            first.status
        },
        output: first.output + &second.output,
    };
    parts
        .into_iter()
        .map(Running::finish)
        .reduce(merge)
        .unwrap()
}

#[test]
#[ignore = "needs root and mpich"]
fn hydra_spans_hosts_over_the_one_interface_that_works_as_root() {
    let program = Program::new(tour);
    let cluster = Cluster::new();
    program
        .run_under(&mut cluster.hydra())
        .assert_toured("hydra", &[2, 2]);
    program
        .run_under(cluster.hydra().env("GPUCOMM_SOCKET_IFNAME", "eth6"))
        .assert_toured("hydra", &[2, 2]);
}

#[test]
#[ignore = "needs root and mpich"]
fn an_unreachable_interface_is_named_with_the_ranks_behind_it_as_root() {
    let program = Program::new(|| println!("{}", Job::from_env().unwrap_err()));
    let cluster = Cluster::new();
    let variables = [("GPUCOMM_SOCKET_IFNAME", "void"), ("GPUCOMM_TIMEOUT", "2")];
    let outcome = program.run_under(cluster.hydra().envs(variables));
    assert_contains(&outcome.output, "rendezvous at 10.9.0.1:");
    assert_contains(&outcome.output, "rank 2 and rank 3 did not arrive");
}

#[test]
#[ignore = "needs root and openmpi-bin"]
fn open_mpi_spans_hosts_as_root() {
    let program = Program::new(tour);
    let cluster = Cluster::new();
    program
        .run_under(&mut cluster.open_mpi("mpirun.openmpi"))
        .assert_toured("openmpi", &[2, 2]);
}

#[test]
#[ignore = "needs root, and Open MPI 5 in GPUCOMM_TEST_OPENMPI5"]
fn open_mpi_5_spans_hosts_as_root() {
    let program = Program::new(tour);
    let cluster = Cluster::new();
    program
        .run_under(&mut cluster.open_mpi(&tool("GPUCOMM_TEST_OPENMPI5")))
        .assert_toured("openmpi", &[2, 2]);
}

#[test]
#[ignore = "needs root, and torchrun in GPUCOMM_TEST_TORCHRUN"]
fn torchrun_spans_hosts_as_root() {
    let program = Program::new(tour);
    let cluster = Cluster::new();
    let agents = [
        (&cluster.alpha, "--node-rank=0"),
        (&cluster.beta, "--node-rank=1"),
    ]
    .map(|(host, node)| {
        let mut agent = host.enter();
        agent.arg(tool("GPUCOMM_TEST_TORCHRUN"));
        agent.args([
            node,
            "--nnodes=2",
            "--nproc-per-node=2",
            "--master-addr=alpha",
            "--no-python",
        ]);
        program.start_under(&mut agent)
    });
    merged(agents).assert_toured("torchrun", &[2, 2]);
}

#[test]
#[ignore = "needs root"]
fn plain_variables_span_hosts_by_name_and_by_ipv6_address_as_root() {
    let program = Program::new(tour);
    let cluster = Cluster::new();
    for master in ["alpha", "fd00::1"] {
        merged(cluster.pods(&program, master)).assert_toured("env", &[2, 2]);
    }
}

#[test]
#[ignore = "needs root"]
fn the_ipv6_loopback_address_is_accepted_as_root() {
    let program = Program::new(tour);
    let cluster = Cluster::new();
    let ranks = ["0", "1", "2"].map(|rank| {
        let variables = [
            ("RANK", rank),
            ("WORLD_SIZE", "3"),
            ("GPUCOMM_ROOT", "[::1]:29500"),
        ];
        program.start_under(cluster.alpha.enter().envs(variables))
    });
    merged(ranks).assert_toured("env", &[3]);
}

#[test]
#[ignore = "needs root"]
fn a_cut_cable_ends_the_waits_on_both_sides_as_root() {
    let program = Program::new(|| {
        let job = Job::builder()
            .timeout(std::time::Duration::from_secs(3))
            .connect()
            .unwrap();
        let channel = job.open_channel("test").unwrap();
        let _ = job.barrier();
        if job.rank() == 3 {
            Running::start(Command::new("ip").args(["link", "set", "eth4", "down"]))
                .finish()
                .assert_success();
        }
        let error = channel.exchange("next", &()).unwrap_err();
        let other_side = if job.rank() < 2 { 2..4 } else { 0..2 };
        assert!(other_side.contains(&error.culprit().unwrap()), "{error}");
    });
    let cluster = Cluster::new();
    merged(cluster.pods(&program, "alpha")).assert_success();
}
