//! Element types and reductions over their bytes.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Type {
    I8,
    U8,
    I16,
    U16,
    I32,
    U32,
    I64,
    U64,
    F16,
    Bf16,
    F32,
    F64,
    F8E4M3,
    F8E5M2,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operator {
    Sum,
    Prod,
    Max,
    Min,
    And,
    Or,
    Xor,
}

/// A floating-point format narrower than `f32`.
struct Narrow {
    bits: u32,
    fraction_bits: u32,
    largest: u16,
    /// The code after `largest` means infinity.
    has_infinity: bool,
    /// Overflow gives `largest`, as the GPU's conversions to FP8 do.
    saturates: bool,
}

const F16: Narrow = Narrow {
    bits: 16,
    fraction_bits: 10,
    largest: 0x7bff,
    has_infinity: true,
    saturates: false,
};
const BF16: Narrow = Narrow {
    fraction_bits: 7,
    largest: 0x7f7f,
    ..F16
};
const E5M2: Narrow = Narrow {
    bits: 8,
    fraction_bits: 2,
    largest: 0x7b,
    has_infinity: true,
    saturates: true,
};
const E4M3: Narrow = Narrow {
    fraction_bits: 3,
    largest: 0x7e,
    has_infinity: false,
    ..E5M2
};

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

impl Narrow {
    fn sign(&self) -> u16 {
        1 << (self.bits - 1)
    }

    fn least_exponent(&self) -> i32 {
        2 - (1 << (self.bits - self.fraction_bits - 2))
    }

    #[inline]
    fn decode(&self, code: u16) -> f64 {
        let magnitude = code & !self.sign();
        let value = if magnitude <= self.largest {
            let steps = (magnitude >> self.fraction_bits).saturating_sub(1);
            let exponent = self.least_exponent() + i32::from(steps) - self.fraction_bits as i32;
            f64::from(magnitude - (steps << self.fraction_bits)) * power_of_two(exponent)
        } else if self.has_infinity && magnitude == self.largest + 1 {
            f64::INFINITY
        } else {
            f64::NAN
        };
        if code == magnitude { value } else { -value }
    }

    /// Rounds to nearest, ties to even.
    #[inline]
    fn encode(&self, value: f64) -> u16 {
        if value.is_nan() {
            return self.sign() - 1;
        }
        let exponent = (value.abs().to_bits() >> 52) as i32 - 1023;
        let exponent = exponent.clamp(self.least_exponent(), 200);
        let scaled = value.abs() * power_of_two(self.fraction_bits as i32 - exponent);
        let steps = ((exponent - self.least_exponent()) as u32) << self.fraction_bits;
        let code = steps.saturating_add(scaled.round_ties_even() as u32);
        let limit = self.largest + u16::from(!self.saturates);
        code.min(limit.into()) as u16
            | if value.is_sign_negative() {
                self.sign()
            } else {
                0
            }
    }
}

/// Replaces each element of `left` by `combine` of it and the element of `right`.
fn zip<const N: usize>(
    left: &mut [u8],
    right: &[u8],
    combine: impl Fn([u8; N], [u8; N]) -> [u8; N],
) {
    for (a, b) in left.as_chunks_mut().0.iter_mut().zip(right.as_chunks().0) {
        *a = combine(*a, *b);
    }
}

fn apply(operator: Operator, a: f64, b: f64) -> f64 {
    match operator {
        Operator::Sum => a + b,
        Operator::Prod => a * b,
        Operator::Max => a.max(b),
        Operator::Min => a.min(b),
        _ => unreachable!("no library exports a bitwise reduction of floats"),
    }
}

/// Evaluates `$body` with `$T` as the Rust type of an integer [`Type`], or else `$float`.
macro_rules! with_integer {
    ($type:expr, $T:ident => $body:expr, $float:expr) => {
        with_integer!($type, $T, $body, $float, I8 i8 U8 u8 I16 i16 U16 u16 I32 i32 U32 u32 I64 i64 U64 u64)
    };
    ($type:expr, $T:ident, $body:expr, $float:expr, $($variant:ident $rust:ident)*) => {
        match $type {
            $(Type::$variant => {
                type $T = $rust;
                $body
            })*
            _ => $float,
        }
    };
}

impl Type {
    pub fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// Folds `parts` in rank order, rounding at every step as a ring of GPUs does.
    pub fn reduce<'a>(
        self,
        operator: Operator,
        parts: impl IntoIterator<Item = &'a [u8]>,
    ) -> Vec<u8> {
        let mut parts = parts.into_iter();
        let mut total = parts.next().unwrap_or_default().to_vec();
        parts.for_each(|part| self.combine(operator, &mut total, part));
        total
    }

    pub fn combine(self, operator: Operator, left: &mut [u8], right: &[u8]) {
        with_integer!(
            self,
            T => zip(left, right, |a, b| {
                let (a, b) = (T::from_ne_bytes(a), T::from_ne_bytes(b));
                T::to_ne_bytes(match operator {
                    Operator::Sum => a.wrapping_add(b),
                    Operator::Prod => a.wrapping_mul(b),
                    Operator::Max => a.max(b),
                    Operator::Min => a.min(b),
                    Operator::And => a & b,
                    Operator::Or => a | b,
                    Operator::Xor => a ^ b,
                })
            }),
            self.zip_floats(left, right, |a, b| apply(operator, a, b))
        )
    }

    fn zip_floats(self, left: &mut [u8], right: &[u8], f: impl Fn(f64, f64) -> f64) {
        let narrow = |format: &Narrow, a, b| format.encode(f(format.decode(a), format.decode(b)));
        let half = |format, a, b| {
            narrow(format, u16::from_ne_bytes(a), u16::from_ne_bytes(b)).to_ne_bytes()
        };
        let byte = |format, [a]: [u8; 1], [b]: [u8; 1]| [narrow(format, a.into(), b.into()) as u8];
        match self {
            Self::F16 => zip(left, right, |a, b| half(&F16, a, b)),
            Self::Bf16 => zip(left, right, |a, b| half(&BF16, a, b)),
            Self::F8E4M3 => zip(left, right, |a, b| byte(&E4M3, a, b)),
            Self::F8E5M2 => zip(left, right, |a, b| byte(&E5M2, a, b)),
            Self::F32 => zip(left, right, |a, b| {
                (f(f32::from_ne_bytes(a).into(), f32::from_ne_bytes(b).into()) as f32).to_ne_bytes()
            }),
            _ => zip(left, right, |a, b| {
                f(f64::from_ne_bytes(a), f64::from_ne_bytes(b)).to_ne_bytes()
            }),
        }
    }

    /// One element of a floating-point type.
    pub fn decode(self, element: &[u8]) -> f64 {
        let value = std::cell::Cell::new(0.0);
        self.zip_floats(&mut element.to_vec(), element, |it, _| value.replace(it));
        value.get()
    }

    /// Multiplies every element by `scalar`, which is one element.
    pub fn scale(self, data: &mut [u8], scalar: &[u8]) {
        self.combine(
            Operator::Prod,
            data,
            &scalar.repeat(data.len() / self.size()),
        );
    }

    /// `1 / n` as one element, for the floating-point types.
    pub fn reciprocal(self, n: usize) -> Option<Vec<u8>> {
        with_integer!(self, _T => None, {
            let mut element = vec![0; self.size()];
            self.zip_floats(&mut element, &[0; 8], |_, _| 1.0 / n as f64);
            Some(element)
        })
    }

    /// Divides every element of an integer type, towards zero.
    pub fn divide(self, data: &mut [u8], n: usize) {
        with_integer!(
            self,
            T => for element in data.as_chunks_mut().0 {
                *element = ((i128::from(T::from_ne_bytes(*element)) / n as i128) as T).to_ne_bytes();
            },
            ()
        )
    }
}

#[cfg(test)]
mod tests {
    use float8::{F8E4M3, F8E5M2};
    use half::{bf16, f16};

    use super::*;

    /// Every code, and the points a quarter, a half and three quarters of the way to the next.
    fn check(format: &Narrow, decode: fn(u16) -> f64, encode: fn(f64) -> u16) {
        for code in (0..=format.largest).flat_map(|code| [code, code | format.sign()]) {
            let value = format.decode(code);
            assert_eq!(value.to_bits(), decode(code).to_bits(), "{code:#x}");
            let last = code & !format.sign() == format.largest;
            let step = if last {
                value - format.decode(code - 1)
            } else {
                format.decode(code + 1) - value
            };
            for between in [0.0, 0.25, 0.5, 0.75].map(|part| value + part * step) {
                assert_eq!(format.encode(between), encode(between), "{between}");
            }
        }
        assert!(format.decode(format.encode(f64::NAN)).is_nan());
        assert_eq!(format.encode(f64::MAX), encode(f64::MAX));
    }

    #[test]
    fn narrow_floats_convert_as_the_half_and_float8_crates_do() {
        check(
            &F16,
            |code| f16::from_bits(code).into(),
            |x| f16::from_f64(x).to_bits(),
        );
        check(
            &BF16,
            |code| bf16::from_bits(code).into(),
            |x| bf16::from_f64(x).to_bits(),
        );
        check(
            &E4M3,
            |code| F8E4M3::from_bits(code as u8).to_f64(),
            |x| F8E4M3::from_f64(x).to_bits().into(),
        );
        check(
            &E5M2,
            |code| F8E5M2::from_bits(code as u8).to_f64(),
            |x| F8E5M2::from_f64(x).to_bits().into(),
        );
    }

    #[test]
    fn integer_sums_wrap_and_averages_round_towards_zero() {
        let mut total = Type::I8.reduce(Operator::Sum, [&[100, 253][..], &[100, 252]]);
        assert_eq!(total, [200, 249]);
        Type::I8.divide(&mut total, 2);
        assert_eq!(total, [-28_i8, -3].map(i8::cast_unsigned));
    }
}
