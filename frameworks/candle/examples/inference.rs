//! Runs a model of GPT-2's form with tensor parallelism, and checks its logits against one rank's.
#![forbid(unsafe_code)]

mod common;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_core::Tensor;
use clap::Parser;
use gpucomm_candle::{Comm, Job, Mesh, TensorParallel};
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

use common::gpt::{Config, Gpt};

const MODEL: &str = "https://huggingface.co/distilbert/distilgpt2";

/// "one, two, three, four," in GPT-2's tokens.
const PROMPT: [u32; 8] = [505, 11, 734, 11, 1115, 11, 1440, 11];

#[derive(Parser)]
struct Arguments {
    /// Holds `config.json` and `model.safetensors`. By default the model hub's distilgpt2 is downloaded
    /// into a folder of that name.
    folder: Option<PathBuf>,
}

fn main() -> Result<()> {
    let folder = Arguments::parse().folder;
    let job = Job::from_env()?;
    let folder = folder.map_or_else(|| download(&job), Ok)?;
    let device = common::device(&job)?;
    let world = Comm::connect(&job, &device)?;
    let mesh = Mesh::new(world.communicator(), &[("all", None), ("alone", Some(1))])?;

    let shared = logits(&world, &folder)?;
    let alone = logits(&Comm::new(mesh.comm("alone")?, &device)?, &folder)?;
    let largest = |it: Tensor| it.abs()?.max_all()?.to_scalar::<f32>();
    let (gap, scale) = (largest((&shared - &alone)?)?, largest(alone)?);
    ensure!(
        gap <= 1e-4 * scale,
        "logits up to {scale} differ from one rank's by {gap}"
    );
    if job.rank() == 0 {
        let next = shared.get(0)?.argmax(1)?.to_vec1::<u32>()?;
        println!("After each of the tokens {PROMPT:?} it expects {next:?}.");
        println!("Logits up to {scale:.1} differ from one rank's by at most {gap:.1e}.");
    }
    common::pass(&job)
}

fn logits(comm: &Comm, folder: &Path) -> Result<Tensor> {
    let (config, mut parallel) = (Config::read(folder)?, TensorParallel::new(comm)?);
    let variables = config.load(&mut parallel, folder)?.into_iter();
    let tensors = variables.map(|(name, it)| (name, it.detach())).collect();
    let ids = Tensor::new(
        &[PROMPT.map(|id| id % config.vocab_size as u32)],
        comm.device(),
    )?;
    let logits = Gpt::new(config, &parallel, tensors)?.logits(&ids)?;
    comm.synchronize()?;
    Ok(logits)
}

/// The ranks take turns, so that those which share a folder download the files once.
fn download(job: &Job) -> Result<PathBuf> {
    let folder = Path::new("distilgpt2");
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
    let agent = Agent::from(Agent::config_builder().tls_config(tls.build()).build());
    let fetch = |name| {
        let response = agent.get(format!("{MODEL}/resolve/main/{name}")).call()?;
        std::fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        std::io::copy(&mut response.into_body().into_reader(), &mut file)?;
        anyhow::Ok(file.persist(folder.join(name))?)
    };
    for turn in 0..job.size() {
        for name in ["config.json", "model.safetensors"] {
            if turn == job.rank() && !folder.join(name).exists() {
                fetch(name).context("cannot download the model; name a folder that has it")?;
            }
        }
        job.barrier()?;
    }
    Ok(folder.into())
}
