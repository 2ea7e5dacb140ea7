//! The thread that owns a rank's sockets.

use std::time::Instant;

use mio::{Events, Token, Waker};

use super::{
    Failure,
    member::Outside,
    message::Message,
    node::{Network, Node, TICK},
};
use crate::{Error, clock::now, net::Mesh, process};

pub(super) const WAKE: Token = Token(usize::MAX);

impl Network for Mesh {
    fn send(&mut self, audience: &[usize], message: &Message) {
        Mesh::send(self, audience, message);
    }

    fn flush(&mut self) {
        Mesh::flush(self);
    }
}

impl Outside for Waker {
    fn wake(&self) {
        // Should it fail, the next tick does the same.
        let _ = Waker::wake(self);
    }

    fn announce(&self, rank: usize, channel: String, error: Error, is_speaker: bool) {
        process::report(rank, is_speaker.then(|| error.to_string()), move || {
            tracing::error!(rank, channel, culprit = error.culprit(), "{error}");
            tracing::enabled!(tracing::Level::ERROR)
        });
    }
}

pub(super) struct ControlLoop {
    pub node: Node,
    pub mesh: Mesh,
}

impl ControlLoop {
    pub fn run(mut self) {
        let Self { node, mesh } = &mut self;
        let mut events = Events::with_capacity(256);
        let (mut last_tick, mut has_descriptors) = (Instant::now(), false);
        while node.step(now(), mesh) {
            if !has_descriptors && node.may_lead() {
                // Without them, some ranks seem silent to this one, which is safe.
                let _ = process::allow_descriptors(node.member.size - 1);
                has_descriptors = true;
            }
            let mut tell = |peer, news| node.handle(peer, news, now());
            let pause = TICK.saturating_sub(last_tick.elapsed());
            mesh.receive(&mut events, pause, &mut tell);
            if last_tick.elapsed() >= TICK {
                mesh.tick(tell);
                last_tick = Instant::now();
            }
        }
        // A port that refuses tells the others that the process has ended.
        if node.member.state().is_exposed {
            std::mem::forget(self);
        }
    }
}

impl Drop for ControlLoop {
    fn drop(&mut self) {
        let member = &self.node.member;
        if std::thread::panicking() {
            member.fail_job(Failure::rank(member.rank, "lost its control thread"), &[]);
        }
        member.state().finished = true;
        member.changed.notify_all();
    }
}
