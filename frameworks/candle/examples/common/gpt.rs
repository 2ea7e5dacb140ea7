//! GPT-2 with tensor parallelism, under the names that its published weights have.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Module, Tensor};
use candle_nn::ops::{layer_norm_slow, softmax};
use gpucomm_candle::{ColumnLinear, RowLinear, ShardedEmbedding, Split, TensorParallel, Weights};
use serde::{Deserialize, Serialize};

pub type Tensors = HashMap<String, Tensor>;

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Config {
    pub vocab_size: usize,
    pub n_positions: usize,
    pub n_embd: usize,
    pub n_layer: usize,
    pub n_head: usize,
    pub layer_norm_epsilon: f32,
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let read = || anyhow::Ok(serde_json::from_slice(&std::fs::read(&path)?)?);
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    /// The name, shape and split of each tensor, in the order of use. GPT-2 stores a linear layer's
    /// weight as `[inputs, outputs]`.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>, Split)> {
        let width = self.n_embd;
        let norm = |name: &str| {
            ["weight", "bias"].map(|it| (format!("{name}.{it}"), vec![width], Split::WHOLE))
        };
        let column = |name: &str, outputs, blocks| {
            [
                (
                    format!("{name}.weight"),
                    vec![width, outputs],
                    Split::fused(1, blocks),
                ),
                (
                    format!("{name}.bias"),
                    vec![outputs],
                    Split::fused(0, blocks),
                ),
            ]
        };
        let row = |name: &str, inputs| {
            [
                (
                    format!("{name}.weight"),
                    vec![inputs, width],
                    Split::along(0),
                ),
                (format!("{name}.bias"), vec![width], Split::WHOLE),
            ]
        };
        let mut all = vec![
            (
                "wte.weight".into(),
                vec![self.vocab_size, width],
                Split::along(0),
            ),
            (
                "wpe.weight".into(),
                vec![self.n_positions, width],
                Split::WHOLE,
            ),
        ];
        for at in 0..self.n_layer {
            all.extend(norm(&format!("h.{at}.ln_1")));
            all.extend(column(&format!("h.{at}.attn.c_attn"), 3 * width, 3));
            all.extend(row(&format!("h.{at}.attn.c_proj"), width));
            all.extend(norm(&format!("h.{at}.ln_2")));
            all.extend(column(&format!("h.{at}.mlp.c_fc"), 4 * width, 1));
            all.extend(row(&format!("h.{at}.mlp.c_proj"), 4 * width));
        }
        all.extend(norm("ln_f"));
        all
    }

    /// Reads this rank's part of each tensor.
    pub fn load(&self, parallel: &mut TensorParallel, folder: &Path) -> Result<Tensors> {
        let (heads, ranks) = (self.n_head, parallel.comm().size());
        ensure!(
            heads.is_multiple_of(ranks),
            "{ranks} ranks cannot share {heads} heads equally"
        );
        let file = Weights::open(folder.join("model.safetensors"))?;
        let prefix = if file.contains("wte.weight") {
            ""
        } else {
            "transformer."
        };
        let load = |(name, _, split)| {
            let tensor = parallel.load(&file, &format!("{prefix}{name}"), split, DType::F32)?;
            Ok((name, tensor))
        };
        self.tensors().into_iter().map(load).collect()
    }
}

pub struct Gpt<'a> {
    config: Config,
    parallel: &'a TensorParallel,
    tensors: Tensors,
    embedding: ShardedEmbedding,
    /// Added to the attention's scores, so that no token sees a later one.
    mask: Tensor,
}

impl<'a> Gpt<'a> {
    pub fn new(config: Config, parallel: &'a TensorParallel, tensors: Tensors) -> Result<Self> {
        let seen = Tensor::tril2(config.n_positions, DType::F32, parallel.comm().device())?;
        Ok(Self {
            embedding: ShardedEmbedding::new(
                parallel,
                tensors["wte.weight"].clone(),
                config.vocab_size,
            )?,
            mask: seen.log()?,
            config,
            parallel,
            tensors,
        })
    }

    /// The same model with other tensors, apart from the embedding.
    pub fn with_tensors(&self, tensors: Tensors) -> Self {
        let (embedding, mask) = (self.embedding.clone(), self.mask.clone());
        Self {
            tensors,
            embedding,
            mask,
            ..*self
        }
    }

    /// From ids of shape `[batch, time]` to logits of shape `[batch, time, vocabulary]`.
    pub fn logits(&self, ids: &Tensor) -> Result<Tensor> {
        let positions = self.tensors["wpe.weight"].narrow(0, 0, ids.dim(1)?)?;
        let mut x = self.embedding.forward(ids)?.broadcast_add(&positions)?;
        for at in 0..self.config.n_layer {
            let name = |part| format!("h.{at}.{part}");
            let qkv = self.column(&name("attn.c_attn"), &self.norm(&name("ln_1"), &x)?)?;
            x = (&x + self.row(&name("attn.c_proj"), &self.attend(&qkv)?)?)?;
            let hidden = self.column(&name("mlp.c_fc"), &self.norm(&name("ln_2"), &x)?)?;
            x = (&x + self.row(&name("mlp.c_proj"), &hidden.gelu()?)?)?;
        }
        let head = ColumnLinear::new(self.parallel, self.tensors["wte.weight"].clone(), None)?;
        let own = head.forward(&self.norm("ln_f", &x)?)?;
        Ok(self.parallel.gather(&own, self.config.vocab_size)?)
    }

    /// The mean cross entropy of predicting each token from those before it.
    pub fn loss(&self, tokens: &Tensor) -> Result<Tensor> {
        let time = tokens.dim(1)? - 1;
        let logits = self.logits(&tokens.narrow(1, 0, time)?)?.flatten_to(1)?;
        let targets = tokens.narrow(1, 1, time)?.flatten_all()?;
        Ok(candle_nn::loss::cross_entropy(&logits, &targets)?)
    }

    /// Attention, on this rank's heads.
    fn attend(&self, qkv: &Tensor) -> candle_core::Result<Tensor> {
        let ((batch, time, _), size) = (qkv.dims3()?, self.config.n_embd / self.config.n_head);
        let heads = qkv
            .reshape((batch, time, 3, (), size))?
            .permute((2, 0, 3, 1, 4))?;
        let part = |at| heads.get(at)?.contiguous();
        let scores = (part(0)?.matmul(&part(1)?.t()?)? / (size as f64).sqrt())?;
        let mask = self.mask.narrow(0, 0, time)?.narrow(1, 0, time)?;
        let mixed = softmax(&scores.broadcast_add(&mask)?, 3)?.matmul(&part(2)?)?;
        mixed.transpose(1, 2)?.reshape((batch, time, ()))
    }

    fn column(&self, name: &str, input: &Tensor) -> Result<Tensor> {
        let (weight, bias) = self.layer(name);
        Ok(ColumnLinear::new(self.parallel, weight.t()?, Some(bias.clone()))?.forward(input)?)
    }

    fn row(&self, name: &str, input: &Tensor) -> Result<Tensor> {
        let (weight, bias) = self.layer(name);
        Ok(RowLinear::new(self.parallel, weight.t()?, Some(bias.clone()))?.forward(input)?)
    }

    /// candle's fused layer norm has no gradient.
    fn norm(&self, name: &str, input: &Tensor) -> candle_core::Result<Tensor> {
        let (weight, bias) = self.layer(name);
        layer_norm_slow(input, weight, bias, self.config.layer_norm_epsilon)
    }

    fn layer(&self, name: &str) -> (&Tensor, &Tensor) {
        let tensor = |part| &self.tensors[&format!("{name}.{part}")];
        (tensor("weight"), tensor("bias"))
    }
}
