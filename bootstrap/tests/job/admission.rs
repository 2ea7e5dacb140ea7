//! Who gets into a job, and what a rendezvous says when it fails.

use std::{
    fs,
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::mpsc,
    thread,
    time::Duration,
};

use gpucomm_bootstrap::{Error, Job, JobBuilder, LocalLaunch, Result};

use crate::support::*;

/// Starts rank 0 on a listener of the test's own.
fn host(address: &str, size: usize) -> (SocketAddr, thread::JoinHandle<Result<usize>>) {
    let listener = TcpListener::bind(address).unwrap();
    let address = listener.local_addr().unwrap();
    let builder = client(address, 0, size).listener(listener);
    (
        address,
        thread::spawn(|| builder.connect().map(|job| sum(&job))),
    )
}

fn client(root: SocketAddr, rank: usize, size: usize) -> JobBuilder {
    Job::builder()
        .rank(rank, size)
        .root(root.to_string())
        .token("secret")
        .timeout(PATIENT)
}

/// Connections that send garbage, claim a huge message, stop halfway, or say nothing.
fn strangers(address: SocketAddr) -> Vec<TcpStream> {
    let mut random = fastrand::Rng::with_seed(7);
    let noise: Vec<u8> = (0..100_000).map(|_| random.u8(..)).collect();
    let scripts: [&[u8]; 5] = [
        b"GET / HTTP/1.1\r\n\r\n",
        &[0xff; 4],
        &[100, 0, 0, 0, 1],
        &[0; 4],
        &noise,
    ];
    let scripts = scripts.into_iter().chain([&[][..]; 100]);
    let connect = |script| {
        let mut stream = TcpStream::connect(address).unwrap();
        let _ = stream.write_all(script);
        stream
    };
    scripts.map(connect).collect()
}

/// The addresses at which this process listens, as the kernel lists them.
fn listening() -> Vec<String> {
    let links = fs::read_dir("/proc/self/fd")
        .unwrap()
        .filter_map(|fd| fs::read_link(fd.ok()?.path()).ok());
    let own: Vec<_> = links.map(|link| link.display().to_string()).collect();
    let tables = ["tcp", "tcp6"]
        .map(|name| fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default());
    let rows = tables.iter().flat_map(|table| table.lines());
    let rows = rows.map(|row| row.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| row[3] == "0A" && own.contains(&format!("socket:[{}]", row[9])))
        .map(|row| row[1].to_owned())
        .collect()
}

#[test]
fn garbage_and_silence_do_not_hold_up_a_rendezvous() {
    let (address, root) = host("127.0.0.1:0", 2);
    let _strangers = strangers(address);
    assert_eq!(sum(&client(address, 1, 2).connect().unwrap()), 3);
    assert_eq!(root.join().unwrap().unwrap(), 3);
}

#[test]
fn a_stranger_that_announces_a_long_message_is_hung_up_on() {
    let (address, root) = host("127.0.0.1:0", 2);
    let mut stranger = TcpStream::connect(address).unwrap();
    stranger.write_all(&4096u32.to_le_bytes()).unwrap();
    stranger
        .set_read_timeout(Some(Duration::from_secs(8)))
        .unwrap();
    let mut greeting = Vec::new();
    stranger.read_to_end(&mut greeting).unwrap();
    assert!(!String::from_utf8_lossy(&greeting).contains("secret"));
    assert_eq!(
        sum(&client(address, 1, 2).connect().unwrap()),
        root.join().unwrap().unwrap()
    );
}

#[test]
fn local_ranks_listen_on_loopback_only_and_strangers_there_do_not_upset_a_recovery() {
    let program = Program::new(|| {
        let job = Job::from_env().unwrap();
        let mut held = Vec::new();
        for address in listening() {
            let port = address.strip_prefix("0100007F:").expect("loopback");
            held.extend(strangers(
                ([127, 0, 0, 1], u16::from_str_radix(port, 16).unwrap()).into(),
            ));
        }
        assert!(!held.is_empty());
        job.barrier().unwrap();
        if job.rank() > 0 {
            assert_eq!(sum(&job.survivors().unwrap()), 3);
        }
    });
    program.run(3, &[]).iter().for_each(Outcome::assert_healthy);
}

#[test]
fn a_job_on_one_host_listens_on_loopback_however_its_address_is_spelt() {
    let program = Program::new(|| {
        let job = Job::from_env().unwrap();
        let addresses = listening();
        let is_loopback = matches!(&addresses[..], [one] if one.starts_with("0100007F:"));
        assert!(is_loopback, "{addresses:?}");
        assert_eq!(sum(&job.survivors().unwrap()), 3);
    });
    // With the last two, rank 0 cannot know that no rank will come from another host.
    let spellings = [
        ["LOCALHOST"; 2],
        ["127.1"; 2],
        ["0.0.0.0"; 2],
        ["0.0.0.0", "localhost"],
    ];
    side_by_side(spellings, |hosts| {
        let port = free_port();
        let ranks = [0, 1].map(|rank| {
            let root = format!("{}:{port}", hosts[rank]);
            Running::start(program.command().envs(plain_variables(rank, 2, &root)))
        });
        assert_healthy(ranks);
    });
}

#[test]
fn the_secret_does_not_travel_and_what_does_opens_no_second_connection() {
    let (address, root) = host("127.0.0.1:0", 2);
    let tap = Tap::new(address);
    assert_eq!(sum(&client(tap.address, 1, 2).connect().unwrap()), 3);
    root.join().unwrap().unwrap();
    let [said, answered] = tap.heard.map(|bytes| bytes.lock().unwrap().clone());
    for bytes in [&said, &answered] {
        let text = String::from_utf8_lossy(bytes);
        assert!(text.contains("gpucomm/") && !text.contains("secret"));
    }

    let (address, root) = host("127.0.0.1:0", 2);
    let mut repeater = TcpStream::connect(address).unwrap();
    repeater.write_all(&said).unwrap();
    let _ = repeater.read_to_end(&mut Vec::new());
    assert_eq!(sum(&client(address, 1, 2).connect().unwrap()), 3);
    root.join().unwrap().unwrap();
    assert_contains(call_a_listener_that_says(answered), "token");
}

fn call_a_listener_that_says(bytes: Vec<u8>) -> Error {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        stream.write_all(&bytes).unwrap();
        stream.read_to_end(&mut Vec::new())
    });
    client(address, 1, 2).connect().unwrap_err()
}

#[test]
fn a_rank_0_of_another_release_is_answered_with_both_protocols() {
    let error = call_a_listener_that_says(b"\x12\0\0\0\x09gpucomm/1\x07unnamed".to_vec());
    assert!(matches!(error, Error::Refused { .. }), "{error}");
    assert_contains(error, r#""gpucomm/2" and the other "gpucomm/1""#);
}

#[test]
fn a_wrong_token_or_size_is_refused_and_the_job_goes_on() {
    let (address, root) = host("127.0.0.1:0", 2);
    for (builder, reason) in [
        (client(address, 1, 2).token("Secret"), "token"),
        (client(address, 1, 2).token("none"), "token"),
        (client(address, 2, 3), "the job has 2 ranks"),
    ] {
        let error = builder.connect().unwrap_err();
        assert!(matches!(error, Error::Refused { .. }), "{error}");
        assert_contains(error, reason);
    }
    assert_eq!(
        sum(&client(address, 1, 2).connect().unwrap()),
        root.join().unwrap().unwrap()
    );
}

#[test]
fn the_second_claim_to_a_rank_is_refused_and_the_job_goes_on() {
    let (address, root) = host("127.0.0.1:0", 3);
    let (sender, receiver) = mpsc::channel();
    for sender in [sender.clone(), sender] {
        thread::spawn(move || sender.send(client(address, 1, 3).connect().map(|job| sum(&job))));
    }
    assert_contains(
        receiver.recv().unwrap().unwrap_err(),
        "rank 1 has already joined",
    );
    assert_eq!(sum(&client(address, 2, 3).connect().unwrap()), 6);
    assert_eq!(
        (
            receiver.recv().unwrap().unwrap(),
            root.join().unwrap().unwrap()
        ),
        (6, 6)
    );
}

#[test]
fn a_process_of_another_launch_cannot_join_at_the_same_port() {
    let program = Program::new(|| assert_eq!(sum(&Job::from_env().unwrap()), 3));
    let launches = [(); 2].map(|()| LocalLaunch::new(2).unwrap());
    let command = |launch: usize, rank| {
        let mut command = program.command();
        launches[launch].configure(rank, &mut command);
        command
    };
    let fields = |launch| {
        let command = command(launch, 0);
        let value = command
            .get_envs()
            .find(|(name, _)| *name == "GPUCOMM_LAUNCH")
            .unwrap()
            .1;
        value
            .unwrap()
            .to_str()
            .unwrap()
            .split(' ')
            .map(String::from)
            .collect::<Vec<_>>()
    };
    let (ours, stale) = (fields(0), fields(1));
    let root = Running::start(&mut command(0, 0));
    let intrude = |name: &str, timeout| {
        let launch = format!("{name} {} {}", stale[1], ours[2]);
        Running::start(
            command(1, 1)
                .env("GPUCOMM_LAUNCH", launch)
                .env("GPUCOMM_TIMEOUT", timeout),
        )
        .finish()
    };
    intrude(&ours[0], "30").assert_failure("its token is not that of this launch");
    intrude(&stale[0], "1").assert_failure("another job listens there");
    Running::start(&mut command(0, 1)).finish().assert_healthy();
    let root = root.finish();
    root.assert_success();
    assert_contains(root.output, "gpucomm[0]: a caller was refused");
}

#[test]
fn a_timeout_on_any_rank_names_the_missing_ranks_and_the_address() {
    let (address, root) = host("127.0.0.1:0", 4);
    let at_client = client(address, 2, 4)
        .timeout(Duration::from_secs(1))
        .connect()
        .unwrap_err();
    for error in [at_client, root.join().unwrap().unwrap_err()] {
        assert!(
            matches!(&error, Error::Rendezvous { missing, .. } if *missing == [1, 3]),
            "{error}"
        );
        assert_contains(&error, "rank 1 and rank 3 did not arrive");
        assert_contains(&error, &address.to_string());
    }
}

#[test]
fn another_service_at_the_address_never_sees_the_token() {
    let service = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = service.local_addr().unwrap();
    let result = client(address, 1, 2)
        .timeout(Duration::from_millis(300))
        .connect();
    assert_blames(result, 0, &format!("{address}: no answer"));
    assert_eq!(service.accept().unwrap().0.read(&mut [0]).unwrap(), 0);
    assert_contains(client(address, 0, 2).connect().unwrap_err(), "GPUCOMM_ROOT");
}

#[test]
fn an_interface_that_does_not_exist_is_answered_with_those_that_do() {
    let program = Program::new(|| assert_contains(Job::from_env().unwrap_err(), "lo (127.0.0.1)"));
    program
        .run(2, &[("GPUCOMM_SOCKET_IFNAME", "nonesuch0")])
        .iter()
        .for_each(Outcome::assert_success);
}
