use std::fmt::{Debug, Display};
use std::path::PathBuf;

use anyhow::Result;
use candle_core::{DType, Device, Shape, Tensor, Var};
use candle_nn::VarMap;
use gpucomm_candle::{Comm, Job};

pub const CPU: &Device = &Device::Cpu;

pub fn connect(job: &Job) -> Result<Comm> {
    Ok(Comm::connect(job, CPU)?)
}

/// The same numbers between -1 and 1 in every process.
pub fn random(seed: usize, shape: impl Into<Shape>) -> Tensor {
    let (shape, mut rng) = (shape.into(), fastrand::Rng::with_seed(seed as u64));
    let values = Vec::from_iter((0..shape.elem_count()).map(|_| 2.0 * rng.f32() - 1.0));
    Tensor::from_vec(values, shape, CPU).unwrap()
}

pub fn values(tensor: &Tensor) -> Vec<f64> {
    let mut flat = tensor.flatten_all().unwrap();
    // candle's conversion of FP8 straight to `f64` never returns.
    if flat.dtype() == DType::F8E4M3 {
        flat = flat.to_dtype(DType::F32).unwrap();
    }
    flat.to_dtype(DType::F64).unwrap().to_vec1().unwrap()
}

#[track_caller]
pub fn assert_close(found: &Tensor, expected: &Tensor, tolerance: f64) {
    assert_eq!(found.dims(), expected.dims());
    for (at, (found, expected)) in values(found).into_iter().zip(values(expected)).enumerate() {
        assert!(
            (found - expected).abs() <= tolerance,
            "element {at} is {found}, not {expected}"
        );
    }
}

#[track_caller]
pub fn assert_error<T: Debug>(outcome: Result<T, impl Display>, words: &[&str]) {
    let message = match outcome {
        Ok(value) => panic!("no error, but {value:?}"),
        Err(error) => error.to_string(),
    };
    assert!(words.iter().all(|it| message.contains(it)), "{message}");
}

/// A folder that all ranks see. It lasts as long as rank 0 keeps the second value.
pub fn shared_folder(job: &Job) -> Result<(PathBuf, tempfile::TempDir)> {
    let own = tempfile::tempdir()?;
    let path = job.broadcast(0, own.path().to_str().unwrap().as_bytes())?;
    Ok((String::from_utf8(path)?.into(), own))
}

/// Two layers, whose lengths no number of ranks divides and which reach across their shares.
pub struct Network(pub VarMap);

impl Network {
    pub fn new(seed: usize, dtype: DType) -> Self {
        let network = Self(VarMap::new());
        let shapes = [
            ("first", [7, 101]),
            ("optional", [1, 101]),
            ("second", [101, 5]),
        ];
        for (at, (name, shape)) in shapes.into_iter().enumerate() {
            let weight = (random(10 * seed + at, &shape) * 0.3).unwrap();
            network.insert(name, &weight.to_dtype(dtype).unwrap());
        }
        network
    }

    pub fn insert(&self, name: &str, value: &Tensor) {
        let var = Var::from_tensor(value).unwrap();
        self.0.data().lock().unwrap().insert(name.into(), var);
    }

    pub fn get(&self, name: &str) -> Tensor {
        self.0.data().lock().unwrap()[name].as_tensor().clone()
    }

    /// The loss on batch number `batch`. The CPU has no product of `bf16`, so it computes in `f32`.
    pub fn loss(&self, batch: usize, uses_optional: bool) -> Result<Tensor> {
        let get = |name| self.get(name).to_dtype(DType::F32);
        let mut hidden = random(1000 + batch, (4, 7)).matmul(&get("first")?)?;
        if uses_optional {
            hidden = hidden.broadcast_add(&get("optional")?)?;
        }
        let output = hidden.tanh()?.matmul(&get("second")?)?;
        Ok((output - random(5000 + batch, (4, 5)))?.sqr()?.mean_all()?)
    }

    /// All the weights.
    pub fn flat(&self) -> Tensor {
        let parts = ["first", "optional", "second"].map(|it| self.get(it).flatten_all().unwrap());
        Tensor::cat(&parts, 0).unwrap().detach()
    }
}
