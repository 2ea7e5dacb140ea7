//! Test data, and the reductions on the CPU.

use nvshmem::{Element, F8E4M3, F8E5M2, bf16, f16};

pub trait Sample: Element {
    /// A value that depends on `bits`. Sums and products of floats made so are exact.
    fn from_bits(bits: u64) -> Self;
}

pub trait Number: Sample + PartialOrd {
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
}

/// The elements `range` of the data that `pe` contributes.
pub fn data<T: Sample>(pe: usize, range: std::ops::Range<usize>) -> Vec<T> {
    let value = |index: usize| {
        let seed = (((pe as u64 + 1) << 32) + index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        T::from_bits(
            (seed ^ (seed >> 29))
                .wrapping_mul(0xbf58_476d_1ce4_e5b9)
                .rotate_left(32),
        )
    };
    range.map(value).collect()
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Sample for $type {
            fn from_bits(bits: u64) -> Self {
                bits as Self
            }
        }
        impl Number for $type {
            fn plus(self, other: Self) -> Self {
                self.wrapping_add(other)
            }
            fn times(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }
        }
    )*};
}
integers!(i8, u8, i16, u16, i32, u32, i64, u64);

macro_rules! floats {
    ($($type:ty: $from_f32:expr),*) => {$(
        impl Sample for $type {
            fn from_bits(bits: u64) -> Self {
                $from_f32([-2.0f32, -1.0, -0.5, 0.5, 1.0, 2.0][(bits % 6) as usize])
            }
        }
        impl Number for $type {
            fn plus(self, other: Self) -> Self {
                self + other
            }
            fn times(self, other: Self) -> Self {
                self * other
            }
        }
    )*};
}
floats!(f16: f16::from_f32, bf16: bf16::from_f32, f32: f32::from, f64: f64::from);

// The mask leaves out the patterns that are not equal to themselves.
impl Sample for F8E4M3 {
    fn from_bits(bits: u64) -> Self {
        F8E4M3::from_bits(bits as u8 & 0xbf)
    }
}

impl Sample for F8E5M2 {
    fn from_bits(bits: u64) -> Self {
        F8E5M2::from_bits(bits as u8 & 0xbf)
    }
}
