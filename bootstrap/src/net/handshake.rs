//! How the two ends of a connection prove that they belong to one launch.
//!
//! The listener names its protocol and its job, and sets a challenge. The caller answers with an
//! HMAC under the secret and a challenge of its own, which the listener answers in turn. So the
//! secret never travels, and a recorded answer opens no second connection.

use std::{
    io::{self, ErrorKind},
    net::SocketAddr,
};

use hmac_sha256::{HMAC, Hash};
use mio::Registry;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{Connection, Frame};
use crate::{Error, Result};

/// Changes whenever a message does.
const PROTOCOL: &str = "gpucomm/2";

type Nonce = [u8; 16];
type Proof = [u8; 32];

/// What tells one job from another.
#[derive(Clone, Default)]
pub(crate) struct Credentials {
    /// Public: a listener tells it to anyone.
    pub name: String,
    /// The secret.
    pub token: String,
    /// Makes a proof good only at the port that the caller has dialled. Where ranks call several
    /// ports, a stranger at one of them could otherwise pass the handshake on, and then take over.
    pub is_tied_to_port: bool,
}

impl Credentials {
    pub fn new(name: String, token: String) -> Self {
        Self {
            name,
            token,
            is_tied_to_port: false,
        }
    }

    pub fn random() -> Result<Self> {
        let draw = || random().map_err(Error::io("get random bytes"));
        Ok(Self::new(hex(&draw()?[..8]), hex(&draw()?)))
    }

    /// Those of the job of the survivors.
    pub fn successor(&self) -> Self {
        self.derive(hex(&Hash::hash(self.name.as_bytes())[..8]))
    }

    /// Those of a job that comes from this one. All who hold these derive the same.
    pub fn derive(&self, name: String) -> Self {
        let token = hex(&HMAC::mac(Frame::new(&("job", &name)).bytes(), &self.token));
        Self::new(name, token)
    }

    fn mac(&self, speaker: &str, nonces: [Nonce; 2], port: u16) -> HMAC {
        let port = self.is_tied_to_port.then_some(port);
        let mut mac = HMAC::new(&self.token);
        mac.update(Frame::new(&(speaker, &self.name, nonces, port)).bytes());
        mac
    }

    fn greeting(&self) -> Frame {
        Frame::new(&Greeting {
            protocol: PROTOCOL.into(),
            job: self.name.clone(),
        })
    }
}

fn random() -> io::Result<Nonce> {
    let mut nonce = Nonce::default();
    getrandom::fill(&mut nonce)?;
    Ok(nonce)
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Each end's first message. Its form is the same in every release.
#[derive(Serialize, Deserialize)]
struct Greeting {
    protocol: String,
    job: String,
}

/// Why two ends did not come together.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Rejection {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(
        "one side speaks the protocol {PROTOCOL:?} and the other {0:?}; \
         build every rank with the same release of gpucomm"
    )]
    Protocol(String),
    #[error(
        "another job listens there, {theirs:?}, while this is {ours:?}; \
         ranks that belong together can share a name in GPUCOMM_LAUNCH_ID"
    )]
    Job { ours: String, theirs: String },
    #[error(
        "its token is not that of this launch. Hosts that share no home folder need the same \
         secret in GPUCOMM_TOKEN on every rank, or GPUCOMM_TOKEN=none to go without one"
    )]
    Token,
}

impl Greeting {
    fn check(self, credentials: &Credentials) -> Result<(), Rejection> {
        if self.protocol != PROTOCOL {
            Err(Rejection::Protocol(self.protocol))
        } else if self.job != credentials.name {
            let (ours, theirs) = (credentials.name.clone(), self.job);
            Err(Rejection::Job { ours, theirs })
        } else {
            Ok(())
        }
    }
}

/// The message that an end waits for.
#[derive(Clone, Copy)]
enum Stage {
    Greeting,
    Challenge,
    Proof([Nonce; 2]),
    Done,
}

/// The caller's end.
pub(super) struct Outgoing {
    pub connection: Connection,
    port: u16,
    stage: Stage,
}

impl Outgoing {
    pub fn open(address: SocketAddr, registry: &Registry) -> io::Result<Self> {
        Ok(Self {
            connection: Connection::open(address, registry)?,
            port: address.port(),
            stage: Stage::Greeting,
        })
    }

    /// Goes as far as it can. Returns whether the listener has proved itself and admits the caller.
    pub fn advance(&mut self, credentials: &Credentials) -> Result<bool, Rejection> {
        let connection = &mut self.connection;
        loop {
            self.stage = match self.stage {
                Stage::Greeting => {
                    let Some(greeting) = connection.receive::<Greeting>()? else {
                        // Calling a closed local port can connect a socket to itself.
                        return match connection.ends() {
                            Ok((local, peer)) if local == peer => {
                                Err(io::Error::from(ErrorKind::ConnectionRefused).into())
                            }
                            _ => Ok(false),
                        };
                    };
                    connection.send_now(credentials.greeting());
                    greeting.check(credentials)?;
                    Stage::Challenge
                }
                Stage::Challenge => {
                    let Some(challenge) = connection.receive()? else {
                        return Ok(false);
                    };
                    let nonces = [challenge, random()?];
                    let proof = credentials.mac("caller", nonces, self.port).finalize();
                    connection.send_now(Frame::new(&(nonces[1], proof)));
                    Stage::Proof(nonces)
                }
                Stage::Proof(nonces) => {
                    let Some(proof) = connection.receive::<Option<Proof>>()? else {
                        return Ok(false);
                    };
                    let mac = credentials.mac("listener", nonces, self.port);
                    if !proof.is_some_and(|proof| mac.finalize_verify(&proof)) {
                        return Err(Rejection::Token);
                    }
                    connection.trust();
                    Stage::Done
                }
                Stage::Done => return Ok(true),
            };
        }
    }
}

/// The listener's end.
pub(super) struct Incoming {
    pub connection: Connection,
    challenge: Nonce,
    stage: Stage,
}

impl Incoming {
    pub fn greet(mut connection: Connection, credentials: &Credentials) -> io::Result<Self> {
        let challenge = random()?;
        connection.send(credentials.greeting());
        connection.send_now(Frame::new(&challenge));
        Ok(Self {
            connection,
            challenge,
            stage: Stage::Greeting,
        })
    }

    /// Goes as far as it can. Gives the first message of a caller that has proved itself.
    pub fn advance<T: DeserializeOwned>(
        &mut self,
        credentials: &Credentials,
    ) -> Result<Option<T>, Rejection> {
        let connection = &mut self.connection;
        connection.flush();
        if let Stage::Greeting = self.stage
            && let Some(greeting) = connection.receive::<Greeting>()?
        {
            greeting.check(credentials)?;
            self.stage = Stage::Challenge;
        }
        if let Stage::Challenge = self.stage
            && let Some((nonce, proof)) = connection.receive::<(Nonce, Proof)>()?
        {
            let nonces = [self.challenge, nonce];
            let port = connection.ends()?.0.port();
            let mac = |speaker| credentials.mac(speaker, nonces, port);
            let is_right = mac("caller").finalize_verify(&proof);
            let answer = is_right.then(|| mac("listener").finalize());
            connection.send_now(Frame::new(&answer));
            answer.ok_or(Rejection::Token)?;
            connection.trust();
            self.stage = Stage::Done;
        }
        match self.stage {
            Stage::Done => Ok(connection.receive()?),
            _ => Ok(None),
        }
    }
}
