//! The contender that averages gradients while the backward pass runs.
//!
//! candle has no hook for a gradient. An operation that copies a variable sees it, so each step
//! computes with new copies.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use candle_core::backend::BackendStorage;
use candle_core::backprop::GradStore;
use candle_core::{CpuStorage, CudaStorage, CustomOp1, Layout, Shape, Tensor};
use gpucomm_candle::Comm;
use nccl::Buckets;

use crate::common::gpt::{Config, Gpt, Tensors};
use crate::{read, write};

/// Small enough that the model fills several.
const BUCKET_BYTES: usize = 4 << 20;

pub struct Hooks {
    /// The last that the model uses comes first.
    variables: Vec<(String, Tensor)>,
    buckets: Arc<Mutex<Buckets<f32>>>,
}

impl Hooks {
    pub fn new(comm: &Comm, config: &Config, tensors: Tensors) -> Result<Self> {
        let names = config.tensors().into_iter().rev().map(|(name, ..)| name);
        let variables = Vec::from_iter(names.map(|name| (name.clone(), tensors[&name].clone())));
        let lengths = Vec::from_iter(variables.iter().map(|(_, it)| it.elem_count()));
        let buckets =
            Buckets::with_bucket_size(comm.communicator(), &lengths, nccl::Avg, BUCKET_BYTES)?;
        let buckets = Arc::new(Mutex::new(buckets));
        Ok(Self { variables, buckets })
    }

    pub fn loss(&self, model: &Gpt, batch: &Tensor) -> Result<Tensor> {
        // The embedding is used at both ends, so its gradient is the last in any case.
        let ((name, embedding), others) = self.variables.split_last().expect("it has variables");
        let mut tensors = Tensors::from([(name.clone(), embedding.clone())]);
        for (index, (name, variable)) in others.iter().enumerate() {
            let buckets = self.buckets.clone();
            tensors.insert(name.clone(), variable.apply_op1(Hook { index, buckets })?);
        }
        model.with_tensors(tensors).loss(batch)
    }

    pub fn backward(&self, loss: &Tensor) -> Result<GradStore> {
        let ((_, embedding), others) = self.variables.split_last().expect("it has variables");
        let mut store = loss.backward()?;
        let mut buckets = self.buckets.lock().unwrap();
        if let Some(gradient) = store.get(embedding) {
            read(gradient, |it| Ok(buckets.pack(others.len(), it)?))?;
        }
        buckets.finish()?;
        for (index, (_, variable)) in self.variables.iter().enumerate() {
            store.insert(
                variable,
                write(variable, |it| Ok(buckets.unpack(index, it)?))?,
            );
        }
        Ok(store)
    }
}

struct Hook {
    index: usize,
    buckets: Arc<Mutex<Buckets<f32>>>,
}

impl CustomOp1 for Hook {
    fn name(&self) -> &'static str {
        "hook"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> candle_core::Result<(CpuStorage, Shape)> {
        candle_core::bail!("the benchmark needs a GPU")
    }

    /// A variable fills its storage.
    fn cuda_fwd(
        &self,
        storage: &CudaStorage,
        layout: &Layout,
    ) -> candle_core::Result<(CudaStorage, Shape)> {
        Ok((storage.try_clone(layout)?, layout.shape().clone()))
    }

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> candle_core::Result<Option<Tensor>> {
        let mut buckets = self.buckets.lock().unwrap();
        read(gradient, |it| Ok(buckets.pack(self.index, it)?)).map_err(candle_core::Error::wrap)?;
        Ok(None)
    }
}
