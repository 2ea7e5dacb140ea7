//! Test data for every element type.

use nccl::{Element, F8E4M3, F8E5M2, bf16, f16};

/// Data repeats with this prime period, so a shifted part never equals the right one.
const PERIOD: usize = 61;

pub trait Number: Element {
    /// The relative error of one rounding; zero for integers.
    const EPSILON: f64;
    const IS_SIGNED: bool;

    fn new(value: f64) -> Self;
    fn value(self) -> f64;
}

macro_rules! numbers {
    ($($type:ty: $epsilon:expr, $signed:expr, $new:expr, $value:expr;)*) => {$(
        impl Number for $type {
            const EPSILON: f64 = $epsilon;
            const IS_SIGNED: bool = $signed;

            fn new(value: f64) -> Self {
                ($new)(value)
            }

            fn value(self) -> f64 {
                ($value)(self)
            }
        }
    )*};
}

numbers! {
    i8: 0.0, true, |x| x as i8, f64::from;
    u8: 0.0, false, |x| x as u8, f64::from;
    i16: 0.0, true, |x| x as i16, f64::from;
    u16: 0.0, false, |x| x as u16, f64::from;
    i32: 0.0, true, |x| x as i32, f64::from;
    u32: 0.0, false, |x| x as u32, f64::from;
    i64: 0.0, true, |x| x as i64, |x| x as f64;
    u64: 0.0, false, |x| x as u64, |x| x as f64;
    f16: 1e-3, true, f16::from_f64, f16::to_f64;
    bf16: 8e-3, true, bf16::from_f64, bf16::to_f64;
    f32: 2e-7, true, |x| x as f32, f64::from;
    f64: 3e-16, true, |x| x, |x| x;
    F8E4M3: 0.0625, true, F8E4M3::from_f64, |x: F8E4M3| x.to_f64();
    F8E5M2: 0.125, true, F8E5M2::from_f64, |x: F8E5M2| x.to_f64();
}

/// A number in `0..limit` that looks unrelated for each `seed` and position.
pub fn draw(seed: usize, at: usize, limit: u64) -> f64 {
    let mixed = ((seed * PERIOD + at % PERIOD + 1) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40) % limit) as f64
}

/// `len` elements of a function of the position that repeats as [`draw`] does.
pub fn periodic<T: Copy>(len: usize, element: impl Fn(usize) -> T) -> Vec<T> {
    let mut values = Vec::from_iter((0..PERIOD).map(element)).repeat(len.div_ceil(PERIOD));
    values.truncate(len);
    values
}

/// `len` elements that are not zero, and differ with `seed`.
pub fn pattern<T: Number>(seed: usize, len: usize) -> Vec<T> {
    periodic(len, |at| T::new(draw(seed, at, 100) + 1.0))
}
