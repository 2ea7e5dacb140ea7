//! Callers that know the secret, and still must not join.

use std::{
    io,
    net::{SocketAddr, TcpListener, TcpStream},
    thread,
    time::{Duration, Instant},
};

use crate::{
    clock,
    control::{Age, Participant, connect, serve},
    net::{Credentials, Endpoint, Port, Scope},
};

fn participant(rank: usize, began: Option<Duration>) -> Participant {
    let is_pod = false;
    Participant {
        rank,
        size: 2,
        checked: false,
        started: Instant::now(),
        timeout: Duration::from_secs(30),
        age: began.map(|began| Age { began, is_pod }),
    }
}

/// Gives the error of a rank 1 that begins at `began`, and calls the address that `route` gives for
/// that of rank 0. A proper rank 1 must then be let in.
fn refusal(
    credentials: &Credentials,
    began: [Option<Duration>; 2],
    route: impl FnOnce(SocketAddr) -> SocketAddr,
) -> String {
    let port = Port::any(Scope::LOCAL).unwrap();
    let join = |address: SocketAddr, began| {
        let root = [Endpoint::parse("root", &address.to_string(), None).unwrap()];
        connect(participant(1, began), &root, Scope::LOCAL, credentials).map(drop)
    };
    thread::scope(|scope| {
        let (address, host) = (port.address, participant(0, began[0]));
        let host = scope.spawn(move || serve(host, port, String::new(), credentials).map(drop));
        let error = join(route(address), began[1]).unwrap_err();
        join(address, None).and(host.join().unwrap()).unwrap();
        error.to_string()
    })
}

#[test]
fn a_rank_that_began_long_before_rank_0_is_refused_unless_the_launch_has_a_name() {
    let began = [120, 0].map(|seconds| Some(clock::now() + Duration::from_secs(seconds)));
    let error = refusal(&Credentials::random().unwrap(), began, |root| root);
    assert!(error.contains("left from an earlier launch"), "{error}");
    assert!(error.contains("GPUCOMM_LAUNCH_ID"), "{error}");
}

#[test]
fn a_proof_that_is_tied_to_its_port_cannot_be_passed_on_from_another() {
    let credentials = Credentials {
        is_tied_to_port: true,
        ..Credentials::random().unwrap()
    };
    let error = refusal(&credentials, [None; 2], |root| {
        let relay = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = relay.local_addr().unwrap();
        thread::spawn(move || {
            let (near, far) = (relay.accept()?.0, TcpStream::connect(root)?);
            thread::scope(|scope| {
                scope.spawn(|| io::copy(&mut &near, &mut &far));
                io::copy(&mut &far, &mut &near)
            })
        });
        address
    });
    assert!(error.contains("its token is not that of this"), "{error}");
}
