//! Variables that are divided among ranks.

use candle_core::shape::Dim;
use candle_core::{D, DType, Tensor, Var};
use candle_nn::VarMap;
use gpucomm_peer::Peer;

use crate::split::Cut;
use crate::{Comm, Error, Parameters, Result, Split, Weights};

/// The ranks that share one copy of a model, and this rank's parts of its variables.
///
/// Build [`ColumnLinear`](crate::ColumnLinear), [`RowLinear`](crate::RowLinear) and
/// [`ShardedEmbedding`](crate::ShardedEmbedding) from those parts. Their collectives use
/// [`gpucomm_peer`]'s kernels where those apply. All these ranks must compute on the same inputs.
///
/// ```no_run
/// use candle_core::{DType::F32, Module, Tensor};
/// use gpucomm_candle::{ColumnLinear, Comm, RowLinear, Split, TensorParallel, Weights};
///
/// fn mlp(comm: &Comm, input: &Tensor) -> gpucomm_candle::Result<Tensor> {
///     let (mut parallel, file) = (TensorParallel::new(comm)?, Weights::open("mlp.safetensors")?);
///     let up = parallel.load(&file, "up.weight", Split::along(0), F32)?;
///     let down = parallel.load(&file, "down.weight", Split::along(1), F32)?;
///     let up = ColumnLinear::new(&parallel, up, None)?;
///     let down = RowLinear::new(&parallel, down, None)?;
///     Ok(down.forward(&up.forward(input)?.gelu()?)?)
/// }
/// ```
#[derive(Debug)]
pub struct TensorParallel {
    comm: Comm,
    parameters: Parameters,
}

impl TensorParallel {
    /// Begins with no variables. Collective and blocking.
    ///
    /// # Errors
    ///
    /// Fails as [`Peer::new`] does.
    pub fn new(comm: &Comm) -> Result<Self> {
        let peer = Peer::new(comm.communicator())?;
        let comm = Comm::new(&peer, comm.device())?;
        let mut parameters = Parameters::from(&VarMap::new());
        parameters.tensor_comm = Some(comm.clone());
        Ok(Self { comm, parameters })
    }

    /// The communicator that its layers use.
    pub fn comm(&self) -> &Comm {
        &self.comm
    }

    /// Its variables, for an optimizer.
    pub fn all_vars(&self) -> Vec<Var> {
        Vec::from_iter(self.parameters.sorted().into_iter().map(|it| it.var))
    }

    /// Reads this rank's part of the tensor `name`, and makes it a variable of type `dtype`. For
    /// inference, `detach` the result.
    ///
    /// # Errors
    ///
    /// Returns [`Error::File`] if the tensor cannot be read, and [`Error::Usage`] if `split` does not
    /// fit it or the name is taken.
    pub fn load(
        &mut self,
        file: &Weights,
        name: &str,
        split: Split,
        dtype: DType,
    ) -> Result<Tensor> {
        let cut = self.plan(name, file.dims(name)?, split)?;
        let own = file.read(name, cut.as_ref(), dtype)?;
        self.keep(name, &own.to_device(self.comm.device())?, cut)
    }

    /// Makes a variable of this rank's part of rank 0's `whole`, such as random first weights.
    /// Collective and blocking.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Usage`] if `split` does not fit, or the name is taken. It also fails as
    /// [`Comm::broadcast`] does.
    pub fn add(&mut self, name: &str, whole: &Tensor, split: Split) -> Result<Tensor> {
        let cut = self.plan(name, whole.dims(), split)?;
        let whole = self.comm.broadcast(&whole.detach(), 0)?;
        self.comm.synchronize()?;
        match &cut {
            Some(it) => self.keep(name, &it.own_part(&whole)?, cut),
            None => self.keep(name, &whole, cut),
        }
    }

    /// Joins the outputs of a [`ColumnLinear`](crate::ColumnLinear) along their last dimension, which
    /// has `len` elements on all ranks together. It has a gradient. Collective.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Usage`] unless `part` is this rank's part of `len`. It also fails as
    /// [`Comm::all_gather`] does.
    pub fn gather(&self, part: &Tensor, len: usize) -> Result<Tensor> {
        let cut = self.cut_of("the gathered tensor", part, D::Minus1, len)?;
        match self.comm.size() {
            1 => Ok(part.clone()),
            _ => cut.join(part),
        }
    }

    /// Prepares a whole tensor for a computation on this rank's parts, such as the weight of a norm that
    /// all heads share. Each rank then sees only a part of its gradient, which this sums. A
    /// [`ColumnLinear`](crate::ColumnLinear) does the same for its input.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Usage`] for a tensor on another device.
    pub fn for_parts(&self, whole: &Tensor) -> Result<Tensor> {
        crate::layers::sum_gradient(&self.comm, whole)
    }

    /// How `part` comes from a tensor whose dimension `dim` has `len` elements.
    pub(crate) fn cut_of(
        &self,
        name: &str,
        part: &Tensor,
        dim: impl Dim,
        len: usize,
    ) -> Result<Cut> {
        let (dim, mut dims) = (dim.to_index(part.shape(), "split")?, part.dims().to_vec());
        let found = std::mem::replace(&mut dims[dim], len);
        let cut = Cut::new(name, &dims, (dim, 1), &self.comm)?;
        if found != cut.own_len() {
            return Err(Error::usage(format!(
                "{name} has {found} elements in dimension {dim}, but this rank's part of {len} has \
                 {}; give the length on all ranks together",
                cut.own_len()
            )));
        }
        Ok(cut)
    }

    fn plan(&self, name: &str, dims: &[usize], split: Split) -> Result<Option<Cut>> {
        if self.parameters.lock().contains_key(name) {
            let problem =
                format!("there is a variable `{name}` already; clone its tensor to tie weights");
            return Err(Error::usage(problem));
        }
        let cut = |along| Cut::new(&format!("`{name}`"), dims, along, &self.comm);
        split.0.map(cut).transpose()
    }

    fn keep(&mut self, name: &str, own: &Tensor, cut: Option<Cut>) -> Result<Tensor> {
        let var = Var::from_tensor(own)?;
        self.parameters.lock().insert(name.to_owned(), var.clone());
        (self.parameters.cuts).extend(cut.map(|cut| (name.to_owned(), cut)));
        Ok(var.into_inner())
    }
}

impl From<&TensorParallel> for Parameters {
    fn from(parallel: &TensorParallel) -> Self {
        parallel.parameters.clone()
    }
}
