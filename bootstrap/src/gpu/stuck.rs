//! Telling the hub of GPU work and calls that stand still, so that it can trace a stall through them.

use std::{sync::Arc, time::Instant};

use gpucomm_buffer::stream::Marker;

use super::GpuUser;
use crate::control::Update;

/// How often in one deadline the work is marked. Work is stuck if it outlasts the next marking.
const MARKINGS: u32 = 4;

pub(super) struct StuckWatch {
    marked: Instant,
    ends: Vec<Arc<Marker>>,
    is_stuck: bool,
}

impl StuckWatch {
    pub fn new() -> Self {
        Self {
            marked: Instant::now(),
            ends: Vec::new(),
            is_stuck: false,
        }
    }

    pub fn look_at(&mut self, user: &GpuUser) {
        self.ends.retain(|end| end.is_reached() == Ok(false));
        let of_job = user.member().timeout;
        let patience = user.channel.timeout_or(of_job).min(of_job) / MARKINGS;
        let is_due = self.marked.elapsed() >= patience;
        // A call that connects to its peers waits for them with nothing on the GPU.
        let is_blocked = user.channel.lock().blocking.has_lasted(patience);
        let is_stuck = is_blocked || is_due && !self.ends.is_empty();
        if is_due && self.ends.is_empty() {
            let ends = user.ends_and_callers().into_iter();
            self.ends.extend(ends.filter_map(|(end, _)| end.ok()));
            self.marked = Instant::now();
        }
        if std::mem::replace(&mut self.is_stuck, is_stuck) != is_stuck && user.channel.attached {
            user.channel.lock().outbox.push(Update::Stuck(is_stuck));
            user.member().wake();
        }
    }
}
