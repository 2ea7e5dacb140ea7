//! A model's variables, in the same order on every rank.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::sync::{MutexGuard, PoisonError};

use candle_core::Var;
use candle_nn::VarMap;

use crate::split::Cut;
use crate::{Comm, Error, Result};

/// The variables of a model. A `&VarMap` converts to it, and so does a
/// [`&TensorParallel`](crate::TensorParallel).
#[derive(Clone)]
pub struct Parameters {
    pub(crate) variables: VarMap,
    /// Those of which this rank has only a part.
    pub(crate) cuts: HashMap<String, Cut>,
    /// The ranks that have the other parts.
    pub(crate) tensor_comm: Option<Comm>,
}

#[derive(Debug)]
pub(crate) struct Parameter {
    pub name: String,
    pub var: Var,
    pub cut: Option<Cut>,
    /// An earlier name of the same variable, under which alone it is trained.
    pub tied_to: Option<String>,
}

impl Parameter {
    pub fn whole_dims(&self) -> Vec<usize> {
        let mut dims = self.var.dims().to_vec();
        (self.cut.iter()).for_each(|cut| dims[cut.dim] = cut.whole_len());
        dims
    }
}

impl Parameters {
    pub(crate) fn lock(&self) -> MutexGuard<'_, HashMap<String, Var>> {
        let variables = self.variables.data().lock();
        variables.unwrap_or_else(PoisonError::into_inner)
    }

    /// In the order of their names, since that of a `VarMap` differs between processes.
    pub(crate) fn sorted(&self) -> Vec<Parameter> {
        let (variables, mut first_names) = (self.lock(), HashMap::new());
        let in_order = BTreeMap::from_iter(&*variables).into_iter();
        Vec::from_iter(in_order.map(|(name, var)| {
            let first = *first_names.entry(var.id()).or_insert(name);
            Parameter {
                name: name.clone(),
                var: var.clone(),
                cut: self.cuts.get(name).cloned(),
                tied_to: (first != name).then(|| first.clone()),
            }
        }))
    }
}

/// Fails on every rank unless all have the variables of rank 0, on the right device.
pub(crate) fn check_alike(comm: &Comm, parameters: &[Parameter]) -> Result<()> {
    let describe = |it: &Parameter| {
        let (dtype, dims) = (it.var.dtype(), it.var.dims());
        match (&it.tied_to, &it.cut) {
            (Some(first), _) => format!("tied to `{first}`"),
            (None, Some(cut)) => format!("{dtype:?} {dims:?} ({cut})"),
            (None, None) => format!("{dtype:?} {dims:?}"),
        }
    };
    let own = BTreeMap::from_iter(parameters.iter().map(|it| (it.name.clone(), describe(it))));
    let first = gpucomm_mesh::broadcast_value(comm.communicator(), Some(&own), 0)?;
    let check = || {
        for name in BTreeSet::from_iter(own.keys().chain(first.keys())) {
            let [here, there] = [&own, &first].map(|it| it.get(name).map_or("missing", |it| it));
            if here != there {
                return Err(Error::usage(format!(
                    "the variable `{name}` is {here} on rank {} and {there} on rank 0; build the \
                     same model on every rank, and on a mesh give the data dimension",
                    comm.rank()
                )));
            }
        }
        if parameters.is_empty() {
            return Err(Error::usage(
                "there are no variables; build the model first",
            ));
        }
        (parameters.iter())
            .try_for_each(|it| comm.check_device(&format!("the variable `{}`", it.name), &it.var))
    };
    comm.agree(check())
}

impl From<&VarMap> for Parameters {
    fn from(variables: &VarMap) -> Self {
        Self {
            variables: variables.clone(),
            cuts: HashMap::new(),
            tensor_comm: None,
        }
    }
}

impl fmt::Debug for Parameters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Parameters").finish_non_exhaustive()
    }
}
