//! Many variables as one flat tensor, so that a step needs few collectives.

use std::ops::Range;

use candle_core::{DType, Tensor};

use crate::collective::join;
use crate::parameters::Parameter;
use crate::{Comm, Result};

/// A bucket is closed once it has this many elements.
const FULL: usize = 1 << 23;

/// Each rank's share is made of whole rows. candle gives one block of threads to each sum, so a long
/// one is fast only row by row.
const ROW: usize = 256;

/// Variables of one type, end to end.
#[derive(Debug)]
pub(crate) struct Bucket {
    /// The index of each variable, and where it lies.
    pub members: Vec<(usize, Range<usize>)>,
    pub dtype: DType,
    /// Whether tensor parallelism has divided its variables.
    pub is_split: bool,
    /// With the padding.
    len: usize,
}

impl Bucket {
    /// The buckets of all the variables that can have gradients.
    pub fn lay_out(parameters: &[Parameter], ranks: usize) -> Vec<Self> {
        let mut buckets = Vec::<Self>::new();
        for (index, parameter) in parameters.iter().enumerate() {
            let (dtype, is_split) = (parameter.var.dtype(), parameter.cut.is_some());
            let len = parameter.var.elem_count();
            if !dtype.is_float() || len == 0 || parameter.tied_to.is_some() {
                continue;
            }
            let has_room =
                |it: &&mut Self| (it.dtype, it.is_split) == (dtype, is_split) && it.len < FULL;
            match buckets.iter_mut().find(has_room) {
                Some(bucket) => {
                    bucket.members.push((index, bucket.len..bucket.len + len));
                    bucket.len += len;
                }
                None => buckets.push(Self {
                    members: vec![(index, 0..len)],
                    dtype,
                    is_split,
                    len,
                }),
            }
        }
        (buckets.iter_mut()).for_each(|it| it.len = it.len.next_multiple_of(ROW * ranks));
        buckets
    }

    pub fn share(&self, rank: usize, ranks: usize) -> Range<usize> {
        self.len / ranks * rank..self.len / ranks * (rank + 1)
    }

    /// The variables that reach into `range`, with the overlap.
    pub fn overlaps(&self, range: Range<usize>) -> impl Iterator<Item = Overlap> {
        self.members.iter().filter_map(move |(index, member)| {
            let (start, end) = (member.start.max(range.start), member.end.min(range.end));
            (start < end).then(|| Overlap {
                index: *index,
                in_variable: start - member.start,
                in_range: start - range.start,
                len: end - start,
            })
        })
    }

    /// The elements in `range` of the tensors that `tensor_of` gives for the variables, in the wide
    /// type. They all have one type. Where it gives none, they are zeros.
    pub fn pack(
        &self,
        range: Range<usize>,
        comm: &Comm,
        mut tensor_of: impl FnMut(usize) -> Result<Option<Tensor>>,
    ) -> Result<Tensor> {
        let (device, wide) = (comm.device(), widen(self.dtype));
        let (mut parts, mut end) = (Vec::<Tensor>::new(), 0);
        for overlap in self.overlaps(range.clone()) {
            if let Some(tensor) = tensor_of(overlap.index)? {
                if overlap.in_range > end {
                    parts.push(Tensor::zeros(
                        overlap.in_range - end,
                        tensor.dtype(),
                        device,
                    )?);
                }
                // Each view takes about a microsecond, which adds up over a step's variables.
                let part = match overlap.len == tensor.elem_count() {
                    true => tensor,
                    false => (tensor.flatten_all()?).narrow(0, overlap.in_variable, overlap.len)?,
                };
                parts.push(part.to_device(device)?.contiguous()?);
                end = overlap.in_range + overlap.len;
            }
        }
        if range.len() > end {
            let dtype = parts.first().map_or(wide, Tensor::dtype);
            parts.push(Tensor::zeros(range.len() - end, dtype, device)?);
        }
        Ok(join(comm, &parts)?.to_dtype(wide)?)
    }

    /// Each variable's index, and a view of its part of the whole bucket `flat`.
    pub fn unpack(&self, flat: &Tensor, parameters: &[Parameter]) -> Result<Vec<(usize, Tensor)>> {
        let view = |(index, range): &(usize, Range<usize>)| {
            let part = flat.narrow(0, range.start, range.len())?;
            match parameters[*index].var.dims() {
                [_] => Ok((*index, part)),
                dims => Ok((*index, part.reshape(dims)?)),
            }
        };
        self.members.iter().map(view).collect()
    }
}

/// The elements that a variable and a range of its bucket have in common.
pub(crate) struct Overlap {
    pub index: usize,
    in_variable: usize,
    pub in_range: usize,
    pub len: usize,
}

/// The type of a variable's sums and of an optimizer's state for it, which has at least 32 bits.
pub(crate) fn widen(dtype: DType) -> DType {
    match dtype {
        DType::F64 => DType::F64,
        _ => DType::F32,
    }
}

/// The sum of the squares of a bucket or of a share of one, as an `f64`.
pub(crate) fn sum_of_squares(flat: &Tensor) -> Result<Tensor> {
    let rows = flat.sqr()?.reshape(((), ROW))?.sum(1)?;
    Ok(rows.to_dtype(DType::F64)?.sum_all()?)
}
