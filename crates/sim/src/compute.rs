//! Pure expressions, on all 32 lanes at once.
//!
//! The common ones are loops that the compiler vectorises. The rest go through [`eval`], a lane at
//! a time.

use warploom_ir::{Binary, Compare, Constant, Type, Unary, eval};

use crate::lanes::{ALL, Lanes, each, with_simd};

/// Where a value lives among a warp's registers.
#[derive(Clone, Copy, Debug)]
pub struct Slot {
    pub ty: Type,
    pub low: u32,
    /// The register of the upper 32 bits. For a narrower type it is register 0, which always holds
    /// zeros.
    pub high: u32,
}

impl Slot {
    /// An operand that is not read.
    pub const UNUSED: Self = Self {
        ty: Type::U32,
        low: 0,
        high: 0,
    };

    #[inline(always)]
    pub fn is_wide(self) -> bool {
        self.high != 0
    }
}

/// What a [`Step`] computes.
#[derive(Clone, Copy, Debug)]
pub enum Function {
    Copy,
    /// A copy that leaves inactive lanes alone. No other step needs to: what it overwrites is dead
    /// in those lanes.
    Assign,
    Unary(Unary),
    Binary(Binary),
    Compare(Compare),
    Fma,
    FmaPairs(Type),
    MaxPairs(Type),
    PermuteBytes,
    Select,
    Cast,
    Pack,
    Extract(u8),
}

/// One computation between registers.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub function: Function,
    pub result: Slot,
    pub operands: [Slot; 3],
}

/// Runs `steps` for the lanes of `mask`.
pub fn run(steps: &[Step], registers: &mut [Lanes], mask: u32) {
    with_simd(
        #[inline(always)]
        || {
            for step in steps {
                if !vectorised(step, registers, mask) {
                    by_lane(step, registers, mask);
                }
            }
        },
    );
}

/// A Rust type that stands for a lane's bits.
trait Scalar: Copy {
    const WIDE: bool;
    fn join(low: u32, high: u32) -> Self;
    fn split(self) -> (u32, u32);
}

macro_rules! scalars {
    ($($ty:ty: $bits:ty, $from:expr, $to:expr;)*) => {$(
        impl Scalar for $ty {
            const WIDE: bool = <$bits>::BITS == 64;

            #[inline(always)]
            fn join(low: u32, high: u32) -> Self {
                $from((u64::from(low) | u64::from(high) << 32) as $bits)
            }

            #[inline(always)]
            fn split(self) -> (u32, u32) {
                let bits = u64::from($to(self));
                (bits as u32, (bits >> 32) as u32)
            }
        }
    )*};
}

scalars! {
    u32: u32, u32::from, u32::from;
    i32: u32, u32::cast_signed, i32::cast_unsigned;
    f32: u32, f32::from_bits, f32::to_bits;
    u64: u64, u64::from, u64::from;
    i64: u64, u64::cast_signed, i64::cast_unsigned;
    f64: u64, f64::from_bits, f64::to_bits;
}

#[inline(always)]
fn map<A: Scalar, B: Scalar, C: Scalar, R: Scalar>(
    step: &Step,
    registers: &mut [Lanes],
    f: impl Fn(A, B, C) -> R,
) {
    let [a, b, c] = step.operands;
    let high = |slot: Slot, wide: bool| {
        if wide {
            &registers[slot.high as usize]
        } else {
            &Lanes::ZERO
        }
    };
    let (a1, b1, c1) = (high(a, A::WIDE), high(b, B::WIDE), high(c, C::WIDE));
    let (a0, b0, c0) = (
        &registers[a.low as usize],
        &registers[b.low as usize],
        &registers[c.low as usize],
    );
    let (mut low, mut high) = (Lanes::ZERO, Lanes::ZERO);
    for i in 0..32 {
        (low[i], high[i]) = f(
            A::join(a0[i], a1[i]),
            B::join(b0[i], b1[i]),
            C::join(c0[i], c1[i]),
        )
        .split();
    }
    registers[step.result.low as usize] = low;
    if R::WIDE {
        registers[step.result.high as usize] = high;
    }
}

/// Runs a step if it is a common one.
#[inline(always)]
fn vectorised(step: &Step, registers: &mut [Lanes], mask: u32) -> bool {
    use Type::{BF16, Bool, F16, F32, F64, I32, I64, U32, U64};

    macro_rules! lanes {
        (|$a:ident: $A:ty| $body:expr) => {
            lanes!(|$a: $A, _b: u32, _c: u32| $body)
        };
        (|$a:ident: $A:ty, $b:ident: $B:ty| $body:expr) => {
            lanes!(|$a: $A, $b: $B, _c: u32| $body)
        };
        (|$a:ident: $A:ty, $b:ident: $B:ty, $c:ident: $C:ty| $body:expr) => {
            map(
                step,
                registers,
                #[inline(always)]
                |$a: $A, $b: $B, $c: $C| $body,
            )
        };
    }
    macro_rules! integer {
        ($op:expr, $T:ty, $Double:ty) => {
            match $op {
                Binary::Add => lanes!(|a: $T, b: $T| a.wrapping_add(b)),
                Binary::Sub => lanes!(|a: $T, b: $T| a.wrapping_sub(b)),
                Binary::Mul => lanes!(|a: $T, b: $T| a.wrapping_mul(b)),
                Binary::MulHigh => lanes!(
                    |a: $T, b: $T| ((a as $Double).wrapping_mul(b.into()) >> <$T>::BITS) as $T
                ),
                Binary::Div => lanes!(|a: $T, b: $T| if b == 0 { 0 } else { a.wrapping_div(b) }),
                Binary::Rem => lanes!(|a: $T, b: $T| if b == 0 { a } else { a.wrapping_rem(b) }),
                Binary::Min => lanes!(|a: $T, b: $T| a.min(b)),
                Binary::Max => lanes!(|a: $T, b: $T| a.max(b)),
                Binary::AbsDiffBytes => lanes!(|a: u32, b: u32| eval::abs_diff_bytes(a, b)),
                Binary::And => lanes!(|a: $T, b: $T| a & b),
                Binary::Or => lanes!(|a: $T, b: $T| a | b),
                Binary::Xor => lanes!(|a: $T, b: $T| a ^ b),
                Binary::Shl => lanes!(|a: $T, b: u32| a.unbounded_shl(b)),
                Binary::Shr => lanes!(|a: $T, b: u32| a.unbounded_shr(b)),
            }
        };
    }
    macro_rules! float {
        ($op:expr, $T:ty) => {
            match $op {
                Binary::Add => lanes!(|a: $T, b: $T| a + b),
                Binary::Sub => lanes!(|a: $T, b: $T| a - b),
                Binary::Mul => lanes!(|a: $T, b: $T| a * b),
                Binary::Div => lanes!(|a: $T, b: $T| a / b),
                Binary::Min => lanes!(|a: $T, b: $T| {
                    if a.is_nan() | b.is_nan() {
                        a + b
                    } else if a.total_cmp(&b).is_lt() {
                        a
                    } else {
                        b
                    }
                }),
                Binary::Max => lanes!(|a: $T, b: $T| {
                    if a.is_nan() | b.is_nan() {
                        a + b
                    } else if a.total_cmp(&b).is_lt() {
                        b
                    } else {
                        a
                    }
                }),
                _ => return false,
            }
        };
    }
    macro_rules! float_unary {
        ($op:expr, $T:ty) => {
            match $op {
                Unary::Neg => lanes!(|a: $T| -a),
                Unary::Abs => lanes!(|a: $T| a.abs()),
                Unary::Sqrt => lanes!(|a: $T| a.sqrt()),
                Unary::Floor => lanes!(|a: $T| a.floor()),
                Unary::RoundEven => lanes!(|a: $T| a.round_ties_even()),
                _ => return false,
            }
        };
    }
    macro_rules! compare {
        ($op:expr, $T:ty) => {
            match $op {
                Compare::Eq => lanes!(|a: $T, b: $T| u32::from(a == b)),
                Compare::Ne => lanes!(|a: $T, b: $T| u32::from(a != b)),
                Compare::Lt => lanes!(|a: $T, b: $T| u32::from(a < b)),
                Compare::Le => lanes!(|a: $T, b: $T| u32::from(a <= b)),
            }
        };
    }

    let (result, first) = (step.result, step.operands[0]);
    let (bits, kept) = (result.ty.bits(), result.ty.mask() as u32);
    match step.function {
        Function::Assign if mask != ALL => {
            for (to, from) in [(result.low, first.low), (result.high, first.high)] {
                let from = registers[from as usize];
                registers[to as usize].blend(mask, &from);
            }
        }
        Function::Copy | Function::Assign => {
            registers[result.low as usize] = registers[first.low as usize];
            if result.is_wide() {
                registers[result.high as usize] = registers[first.high as usize];
            }
        }
        Function::Select if result.is_wide() => {
            lanes!(|test: u32, a: u64, b: u64| if test != 0 { a } else { b })
        }
        Function::Select => lanes!(|test: u32, a: u32, b: u32| if test != 0 { a } else { b }),
        Function::Pack if result.is_wide() => lanes!(|low: u32, high: u32| u64::join(low, high)),
        Function::Pack => lanes!(|low: u32, high: u32| low | high.wrapping_shl(bits / 2)),
        Function::Extract(half) if first.is_wide() => {
            registers[result.low as usize] =
                registers[if half == 0 { first.low } else { first.high } as usize];
        }
        Function::Extract(half) => {
            let shift = bits * u32::from(half);
            lanes!(|a: u32| a.wrapping_shr(shift) & kept);
        }
        Function::Fma if result.is_wide() => lanes!(|a: f64, b: f64, c: f64| a.mul_add(b, c)),
        Function::Fma => lanes!(|a: f32, b: f32, c: f32| a.mul_add(b, c)),
        Function::PermuteBytes => lanes!(|a: u32, b: u32, c: u32| eval::permute_bytes(a, b, c)),
        Function::FmaPairs(half) => {
            lanes!(|a: u32, b: u32, c: u32| eval::fma_pairs(half, [a, b, c].map(u64::from)) as u32)
        }
        Function::MaxPairs(half) => {
            lanes!(|a: u32, b: u32| eval::max_pairs(half, [a, b].map(u64::from)) as u32)
        }
        Function::Unary(op) => match first.ty {
            Bool | U32 | I32 if op == Unary::Not => lanes!(|a: u32| a ^ kept),
            F32 if op == Unary::RecipApprox => {
                lanes!(|a: f32| flush(f64::from(flush(a.into())).recip()))
            }
            F32 if op == Unary::RsqrtApprox => {
                lanes!(|a: f32| flush(f64::from(flush(a.into())).sqrt().recip()))
            }
            F32 if op == Unary::Exp2Approx => lanes!(|a: f32| flush(exp2(a.into()))),
            F32 if op == Unary::TanhApprox => lanes!(|a: f32| tanh(a.into()) as f32),
            F32 => float_unary!(op, f32),
            F64 => float_unary!(op, f64),
            _ => return false,
        },
        Function::Binary(op) => match first.ty {
            Bool | U32 => integer!(op, u32, u64),
            I32 => integer!(op, i32, i64),
            U64 => integer!(op, u64, u128),
            I64 => integer!(op, i64, i128),
            F32 => float!(op, f32),
            F64 => float!(op, f64),
            _ => return false,
        },
        Function::Compare(op) => match first.ty {
            U32 => compare!(op, u32),
            I32 => compare!(op, i32),
            U64 => compare!(op, u64),
            I64 => compare!(op, i64),
            F32 => compare!(op, f32),
            F64 => compare!(op, f64),
            _ => return false,
        },
        Function::Cast => match (first.ty, result.ty) {
            (F32, BF16) => lanes!(|a: f32| f32_to_bf16(a)),
            (F32, F16) => lanes!(|a: f32| f32_to_f16(a)),
            (BF16, F32) => lanes!(|a: u32| a << 16),
            (F16, F32) => lanes!(|a: u32| f16_to_f32(a)),
            (F32, F64) => lanes!(|a: f32| f64::from(a)),
            (F64, F32) => lanes!(|a: f64| a as f32),
            (F32, I32) => lanes!(|a: f32| a as i32),
            (F32, U32) => lanes!(|a: f32| a as u32),
            (I32, F32) => lanes!(|a: i32| a as f32),
            (U32, F32) => lanes!(|a: u32| a as f32),
            (I32, I64 | U64) => lanes!(|a: i32| i64::from(a)),
            (from, to)
                if !to.is_integer()
                    || !(from.is_unsigned() || from.is_signed() && from.bits() >= bits) =>
            {
                return false;
            }
            (_, I64 | U64) => lanes!(|a: u64| a),
            _ => lanes!(|a: u32| a & kept),
        },
    }
    true
}

#[inline(never)]
fn by_lane(step: &Step, registers: &mut [Lanes], mask: u32) {
    let result = step.result;
    for lane in each(mask) {
        let [a, b, _] = step.operands.map(|slot| {
            Constant::new(
                slot.ty,
                u64::join(
                    registers[slot.low as usize][lane],
                    registers[slot.high as usize][lane],
                ),
            )
        });
        let (low, high) = match step.function {
            Function::Unary(op) => eval::unary(op, a).bits(),
            Function::Binary(op) => eval::binary(op, a, b).bits(),
            Function::Compare(op) => eval::compare(op, a, b).into(),
            _ => eval::cast(a, result.ty).bits(),
        }
        .split();
        registers[result.low as usize][lane] = low;
        registers[result.high as usize][lane] = high;
    }
}

/// The nearest `f32`, with subnormals as zero.
#[inline(always)]
pub fn flush(x: f64) -> f32 {
    (if x.abs() < f32::MIN_POSITIVE.into() {
        0f64.copysign(x)
    } else {
        x
    }) as f32
}

/// 2ˣ to far better than `f32`'s precision within its range, without a branch or a call.
#[inline(always)]
fn exp2(x: f64) -> f64 {
    // Adding this rounds to a whole number, which lands in the low bits.
    const SHIFT: f64 = (3u64 << 51) as f64;
    let x = x.clamp(-200.0, 200.0);
    let shifted = x + SHIFT;
    let scale = f64::from_bits(shifted.to_bits().wrapping_add(1023) << 52);
    let rest = (x - (shifted - SHIFT)) * std::f64::consts::LN_2;
    let mut series = 1.0;
    for term in [
        12.0, 11.0, 10.0, 9.0, 8.0, 7.0, 6.0, 5.0, 4.0, 3.0, 2.0, 1.0,
    ] {
        series = 1.0 + series * (rest * (1.0 / term));
    }
    scale * series
}

#[inline(always)]
fn tanh(x: f64) -> f64 {
    let power = exp2(2.0 * std::f64::consts::LOG2_E * x);
    // Near zero the quotient cancels, and the series is short.
    let series = x * (1.0 - x * x * (1.0 / 3.0 - x * x * (2.0 / 15.0)));
    if x.abs() < 1.0 / 256.0 {
        series
    } else {
        (power - 1.0) / (power + 1.0)
    }
}

/// Drops the low `shift` bits, rounding to nearest even.
#[inline(always)]
fn round_off(bits: u32, shift: u32) -> u32 {
    bits.wrapping_add((1 << (shift - 1)) - 1)
        .wrapping_add(bits >> shift & 1)
        >> shift
}

#[inline(always)]
fn f32_to_bf16(x: f32) -> u32 {
    if x.is_nan() {
        x.to_bits() >> 16 | 0x40
    } else {
        round_off(x.to_bits(), 16)
    }
}

/// The difference between the exponent biases of `f32` and `f16`, in an `f32`'s exponent field.
const F16_REBIAS: u32 = (127 - 15) << 23;
const F16_LEAST_NORMAL: f32 = 1.0 / 16_384.0;

#[inline(always)]
fn f32_to_f16(x: f32) -> u32 {
    let magnitude = if x.is_nan() {
        0x7e00 | x.to_bits() >> 13 & 0x3ff
    } else if x.abs() < F16_LEAST_NORMAL {
        // The last place of 0.5 is that of a subnormal, so the addition does the rounding.
        (x.abs() + 0.5).to_bits() & 0x7ff
    } else {
        round_off(x.abs().to_bits().wrapping_sub(F16_REBIAS), 13).min(0x7c00)
    };
    x.to_bits() >> 16 & 0x8000 | magnitude
}

/// The value of the `f16` in the low half of `bits`.
#[inline(always)]
pub fn f16_to_f32(bits: u32) -> f32 {
    let code = bits & 0x7fff;
    let subnormal = (code.cast_signed() as f32 * (F16_LEAST_NORMAL / 1024.0)).to_bits();
    let normal = (code << 13).wrapping_add(if code < 0x7c00 {
        F16_REBIAS
    } else {
        2 * F16_REBIAS
    });
    f32::from_bits((bits & 0x8000) << 16 | if code < 0x400 { subnormal } else { normal })
}
