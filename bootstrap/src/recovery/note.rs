//! What leaders and the other ranks say to each other.

use serde::{Deserialize, Serialize};

use super::{
    lease::Round,
    paxos::{Reply, Request, Team},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Note {
    Call(Call),
    /// Answers a call. A rank also sends it when its status changes, and to find a leader.
    Present(Option<Round>, Status),
    /// The rank's time to ask is up.
    Dismiss,
    Request(Request),
    Reply(Reply),
    Chosen(Team),
    /// These ranks ask to go on, and are too few.
    Minority(Vec<usize>),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Call {
    pub round: Round,
    pub knows_survivors: bool,
    /// No rank can take the data of released GPU work for a result.
    pub is_released: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Status {
    pub stance: Stance,
    pub knows_survivors: bool,
    /// The job has failed here, and holds no GPU work of which the program has not been told.
    pub is_settled: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum Stance {
    #[default]
    Busy,
    /// It would listen on `port`, and has seen these ranks blamed.
    Asking {
        port: u16,
        suspects: Vec<usize>,
    },
    Dismissed,
    Left,
}
