//! Checkpoints: safetensors files of whole tensors, with our numbers in the header's metadata.

use std::collections::HashMap;
use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use candle_core::{DType, Device, Tensor};

use crate::parameters::Parameter;
use crate::replica::Replica;
use crate::{Error, Result, Weights};

const VERSION: usize = 1;
const VERSION_KEY: &str = "gpucomm.version";
const STEP_KEY: &str = "gpucomm.step";

/// Collects a checkpoint in the host memory of the mesh's first rank.
pub(crate) struct Writer<'a> {
    replica: &'a Replica,
    tensors: HashMap<String, Tensor>,
    notes: HashMap<String, String>,
}

impl<'a> Writer<'a> {
    /// Collective. It returns only once every rank has finished the same step.
    pub fn with_weights(replica: &'a Replica, step: usize) -> Result<Self> {
        replica.agree(replica.check_variables())?;
        check_same_step(replica, step, "give the same step on every rank")?;
        let mut writer = Self {
            replica,
            tensors: HashMap::new(),
            notes: HashMap::new(),
        };
        writer.note(VERSION_KEY, VERSION);
        writer.note(STEP_KEY, step);
        for parameter in &replica.parameters {
            writer.add("", parameter, &parameter.var)?;
        }
        Ok(writer)
    }

    pub fn note(&mut self, key: &str, number: usize) {
        self.notes.insert(key.to_owned(), number.to_string());
    }

    /// Adds a tensor that is divided as `parameter` is. Collective.
    pub fn add(&mut self, prefix: &str, parameter: &Parameter, own: &Tensor) -> Result<()> {
        if self.replica.comm.rank() != 0 {
            return Ok(());
        }
        let whole = match &parameter.cut {
            Some(cut) => cut.join(&own.detach())?,
            None => own.detach(),
        };
        self.replica.synchronize()?;
        if self.is_writer() {
            let name = format!("{prefix}{}", parameter.name);
            self.tensors.insert(name, whole.to_device(&Device::Cpu)?);
        }
        Ok(())
    }

    /// Collective.
    pub fn commit(self, path: &Path) -> Result<()> {
        let replica = self.replica;
        let outcome = self.is_writer().then(|| self.replace(path));
        let describe = |error| {
            let problem = format!(
                "cannot write the checkpoint: {error}; give a path in a writable folder with room, \
                 to which nothing else saves at the same time"
            );
            Error::file(path, problem)
        };
        replica.agree(outcome.unwrap_or(Ok(())).map_err(describe))
    }

    fn is_writer(&self) -> bool {
        let is_first_part = self.replica.tensor_comm().is_none_or(|it| it.rank() == 0);
        self.replica.comm.rank() == 0 && is_first_part
    }

    /// The data reaches the disk before the name does, so a crash leaves the old file or the new one.
    fn replace(self, path: &Path) -> Result<(), Box<dyn std::error::Error>> {
        let path = std::path::absolute(path)?;
        let (folder, name) =
            (path.parent().zip(path.file_name())).ok_or("that is no file's name")?;
        // Its name is fixed, so that what a killed save has left is found and removed.
        let drafts = format!(".{}.gpucomm-draft", name.display());
        _ = std::fs::remove_dir_all(folder.join(&drafts));
        let drafts = (tempfile::Builder::new().prefix(&drafts).rand_bytes(0)).tempdir_in(folder)?;
        let draft = (tempfile::Builder::new().permissions(Permissions::from_mode(0o666)))
            .tempfile_in(&drafts)?;
        // safetensors puts a file of its own in the draft's place, which only its owner can read. That
        // gets the permissions of the last checkpoint, or else those of any new file.
        let pattern = path.metadata().or_else(|_| draft.as_file().metadata())?;
        safetensors::serialize_to_file(&self.tensors, Some(self.notes), draft.path())?;
        let written = File::open(&draft)?;
        written.set_permissions(pattern.permissions())?;
        written.sync_all()?;
        draft.persist(&path)?;
        Ok(File::open(folder)?.sync_all()?)
    }
}

/// A checkpoint that every rank has open.
pub(crate) struct Reader {
    pub file: Weights,
    step: usize,
}

impl Reader {
    /// Collective.
    pub fn open(replica: &Replica, path: &Path) -> Result<Self> {
        let open = || {
            replica.check_variables()?;
            let file = Weights::open(path)?;
            let remedy = "load other weights before you make the model parallel";
            let version = number(&file, VERSION_KEY, remedy)?;
            if version != VERSION {
                let problem = format!("its format has version {version}; upgrade gpucomm-candle");
                return Err(file.error(problem));
            }
            let step = number(&file, STEP_KEY, remedy)?;
            Ok(Self { file, step })
        };
        let reader = replica.agree(open())?;
        check_same_step(replica, reader.step, "give every rank the same checkpoint")?;
        Ok(reader)
    }

    /// This rank's part of a tensor that is divided as `parameter` is, on the CPU.
    pub fn read(&self, prefix: &str, parameter: &Parameter, dtype: DType) -> Result<Tensor> {
        let name = format!("{prefix}{}", parameter.name);
        let (found, needed) = (self.file.dims(&name)?, parameter.whole_dims());
        if found != needed {
            let problem =
                format!("`{name}` has the shape {found:?}, and the model's has {needed:?}");
            return Err(self.file.error(problem));
        }
        self.file.read(&name, parameter.cut.as_ref(), dtype)
    }

    pub fn weights(&self, replica: &Replica) -> Result<Vec<Tensor>> {
        let read = |it: &Parameter| self.read("", it, it.var.dtype());
        replica.parameters.iter().map(read).collect()
    }

    /// Sets the weights once all ranks have read theirs, and gives the step.
    pub fn restore(self, replica: &mut Replica, weights: Vec<Tensor>) -> Result<usize> {
        for (Parameter { var, .. }, weight) in replica.parameters.iter().zip(weights) {
            var.set(&weight.to_device(var.device())?)?;
        }
        (replica.accumulated, replica.norm) = (None, None);
        Ok(self.step)
    }
}

pub(crate) fn number(file: &Weights, key: &str, remedy: &str) -> Result<usize> {
    let number = file.note(key).and_then(|text| text.parse().ok());
    number.ok_or_else(|| file.error(format!("its metadata has no number `{key}`; {remedy}")))
}

fn check_same_step(replica: &Replica, step: usize, remedy: &str) -> Result<()> {
    let (mut least, mut most) = (step, step);
    for comm in replica.tensor_comm().into_iter().chain([&replica.comm]) {
        for (low, high) in gpucomm_mesh::gather_values(comm.communicator(), &(least, most))? {
            (least, most) = (least.min(low), most.max(high));
        }
    }
    match least == most {
        true => Ok(()),
        false => Err(Error::usage(format!(
            "the ranks are at the steps {least} to {most}; {remedy}"
        ))),
    }
}
