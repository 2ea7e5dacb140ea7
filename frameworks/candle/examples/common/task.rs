//! A folder with a random GPT, and a made-up language for it to learn.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor, safetensors};
use candle_nn::ParamsAdamW;
use fastrand::Rng;
use gpucomm_candle::{Comm, Job, Sampler};

use super::gpt::Config;

/// The rows of a step, on all ranks together.
const BATCH: usize = 24;

pub const MAX_NORM: f64 = 1.0;

pub fn adamw() -> ParamsAdamW {
    ParamsAdamW {
        lr: 2e-3,
        ..ParamsAdamW::default()
    }
}

#[derive(clap::Parser)]
pub struct Task {
    /// Holds the first weights and the batches. It is filled if it has no `config.json`.
    pub folder: PathBuf,
    /// The steps for which a new folder has batches.
    #[arg(long, default_value_t = 100)]
    steps: usize,
    /// The width of a new folder's model, a multiple of 4.
    #[arg(long, default_value_t = 32)]
    width: usize,
    /// The layers of a new folder's model.
    #[arg(long, default_value_t = 2)]
    layers: usize,
    /// The tokens in a row of a new folder's batches.
    #[arg(long, default_value_t = 16)]
    context: usize,
}

impl Task {
    /// Collective.
    pub fn prepare(&self, job: &Job) -> Result<Config> {
        if job.rank() == 0 && !self.folder.join("config.json").exists() {
            self.fill()?;
        }
        job.barrier()?;
        Config::read(&self.folder)
    }

    /// This rank's tokens for each step.
    pub fn batches(&self, comm: &Comm) -> Result<Vec<Tensor>> {
        let ranks = comm.size();
        ensure!(
            BATCH.is_multiple_of(ranks),
            "{ranks} ranks cannot share {BATCH} rows equally"
        );
        let tokens =
            &safetensors::load(self.folder.join("data.safetensors"), &Device::Cpu)?["tokens"];
        let select = |rows: Vec<usize>| {
            let rows = Tensor::from_iter(rows.into_iter().map(|row| row as u32), &Device::Cpu)?;
            Ok(tokens.index_select(&rows, 0)?.to_device(comm.device())?)
        };
        let sampler = Sampler::new(comm, tokens.dim(0)?, BATCH / ranks)?;
        sampler.in_order().map(select).collect()
    }

    fn fill(&self) -> Result<()> {
        let config = Config {
            vocab_size: 251,
            n_positions: self.context,
            n_embd: self.width,
            n_layer: self.layers,
            n_head: 4,
            layer_norm_epsilon: 1e-5,
        };
        ensure!(
            self.width.is_multiple_of(config.n_head),
            "give a width that is a multiple of 4"
        );
        std::fs::create_dir_all(&self.folder)?;
        let mut rng = Rng::with_seed(0);

        let mut weights = HashMap::new();
        for (name, dims, _) in config.tensors() {
            let mean = f32::from(name.contains("ln_") && name.ends_with("weight"));
            let values = (0..dims.iter().product()).map(|_| mean + 0.08 * (rng.f32() - 0.5));
            weights.insert(
                name,
                Tensor::from_iter(values, &Device::Cpu)?.reshape(dims)?,
            );
        }
        safetensors::save(&weights, self.folder.join("model.safetensors"))?;

        // Each token has one of two successors.
        let (rows, vocabulary) = (self.steps * BATCH, config.vocab_size as i64);
        let mut tokens = Vec::new();
        for _ in 0..rows {
            let first = Some(rng.i64(0..vocabulary));
            let next = |last: &i64| Some((7 * last + rng.i64(1..=2)) % vocabulary);
            tokens.extend(std::iter::successors(first, next).take(self.context + 1));
        }
        let tokens = Tensor::from_vec(tokens, (rows, self.context + 1), &Device::Cpu)?;
        tokens.save_safetensors("tokens", self.folder.join("data.safetensors"))?;
        Ok(std::fs::write(
            self.folder.join("config.json"),
            serde_json::to_vec(&config)?,
        )?)
    }
}

/// The mean of the ranks' losses.
pub fn mean_loss(comm: &Comm, loss: &Tensor) -> gpucomm_candle::Result<f32> {
    let mean = comm.all_reduce(loss, nccl::Avg)?;
    comm.synchronize()?;
    Ok(mean.to_scalar()?)
}
