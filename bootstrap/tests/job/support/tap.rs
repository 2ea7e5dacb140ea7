//! A relay for one connection, which keeps a copy of all that passes.

use std::{
    io::{Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};

pub struct Tap {
    pub address: SocketAddr,
    /// What the caller has sent, and what the listener has.
    pub heard: [Arc<Mutex<Vec<u8>>>; 2],
    ends: Arc<Mutex<Vec<TcpStream>>>,
}

impl Tap {
    pub fn new(target: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let tap = Self {
            address: listener.local_addr().unwrap(),
            heard: Default::default(),
            ends: Arc::default(),
        };
        let (heard, kept) = (tap.heard.clone(), Arc::clone(&tap.ends));
        thread::spawn(move || {
            let ends = [
                listener.accept().unwrap().0,
                TcpStream::connect(target).unwrap(),
            ];
            for (side, heard) in heard.into_iter().enumerate() {
                let [mut from, mut to] = [side, 1 - side].map(|it| ends[it].try_clone().unwrap());
                to.set_nodelay(true).unwrap();
                thread::spawn(move || {
                    let mut chunk = [0; 4096];
                    while let Ok(length @ 1..) = from.read(&mut chunk) {
                        heard.lock().unwrap().extend(&chunk[..length]);
                        let _ = to.write_all(&chunk[..length]);
                    }
                    let _ = to.shutdown(Shutdown::Both);
                });
            }
            kept.lock().unwrap().extend(ends);
        });
        tap
    }

    pub fn close(&self) {
        let ends = self.ends.lock().unwrap();
        assert_eq!(ends.len(), 2);
        ends.iter()
            .for_each(|end| drop(end.shutdown(Shutdown::Both)));
    }
}
