//! The inputs of a call, and its right outputs.

use gpucomm_peer::Operation;
use nccl::{DataType, bf16, f16};

use crate::call::Call;

/// The bits of an element. Most are numbers of similar size, whose sum depends on the order and the
/// rounding. The rest are any bits, and negative zeros on all ranks.
fn element(call: &Call, rank: usize, at: usize) -> u32 {
    let mix = |seed: u64| fastrand::Rng::with_seed(call.salt ^ seed).u64(..);
    let bits = mix((rank as u64 + 1) << 40 ^ at as u64);
    match mix(at as u64) % 16 {
        _ if call.data_type == DataType::U8 => bits as u32,
        0 => narrow(call, -0.0),
        1 if bits >> 32 & 1 == 0 => narrow(call, f32::INFINITY.copysign(bits as i32 as f32)),
        2..5 => bits as u32,
        _ => narrow(call, bits as i32 as f32 / 1e8),
    }
}

fn widen(call: &Call, bits: u32) -> f32 {
    match call.data_type {
        DataType::F16 => f16::from_bits(bits as u16).to_f32(),
        DataType::BF16 => bf16::from_bits(bits as u16).to_f32(),
        _ => f32::from_bits(bits),
    }
}

/// A sum that is no number may have any payload, so all get the same.
fn narrow(call: &Call, value: f32) -> u32 {
    let value = if value.is_nan() { f32::NAN } else { value };
    match call.data_type {
        DataType::F16 => f16::from_f32(value).to_bits().into(),
        DataType::BF16 => bf16::from_f32(value).to_bits().into(),
        _ => value.to_bits(),
    }
}

fn write(call: &Call, bytes: &mut [u8], bits: impl Fn(usize, &[u8]) -> u32) {
    for (at, element) in bytes.chunks_mut(call.data_type.size()).enumerate() {
        let bits = bits(at, element).to_le_bytes();
        element.copy_from_slice(&bits[..element.len()]);
    }
}

pub fn input(call: &Call, rank: usize, bytes: &mut [u8]) {
    write(call, bytes, |at, _| element(call, rank, at));
}

pub fn output(call: &Call, rank: usize, bytes: &mut [u8]) {
    let sum = |at| {
        let terms = (0..call.ranks).map(|rank| widen(call, element(call, rank, at)));
        narrow(
            call,
            terms.reduce(|sum, term| sum + term).unwrap_or_default(),
        )
    };
    write(call, bytes, |at, _| {
        let (part, own) = (at / call.count, rank * call.count + at % call.count);
        match call.operation {
            Operation::AllReduce => sum(at),
            Operation::ReduceScatter => sum(own),
            Operation::AllGather => element(call, part, at % call.count),
            Operation::Broadcast => element(call, call.root, at),
            _ => element(call, part, own),
        }
    });
}

pub fn unify_nans(call: &Call, bytes: &mut [u8]) {
    if matches!(
        call.operation,
        Operation::AllReduce | Operation::ReduceScatter
    ) {
        write(call, bytes, |_, element| {
            let bits = element
                .iter()
                .rev()
                .fold(0, |bits, &byte| bits << 8 | u32::from(byte));
            narrow(call, widen(call, bits))
        });
    }
}
