//! What each expression gives, by Rust's own arithmetic, and the operands that are worth trying.
//!
//! It shares no code with the IR's evaluator.

use fastrand::Rng;

use crate::kit::Type::*;
use crate::kit::{Binary, Compare, Constant, Expr, Type, Unary};

pub const TYPES: [Type; 15] = [
    Bool, U8, U16, U32, U64, I8, I16, I32, I64, E4M3, E5M2, F16, BF16, F32, F64,
];

/// The bits of a float's fraction, and the code of its largest finite value.
fn format(ty: Type) -> (u32, u64) {
    match ty {
        E4M3 => (3, 0x7e),
        E5M2 => (2, 0x7b),
        F16 => (10, 0x7bff),
        BF16 => (7, 0x7f7f),
        F32 => (23, f32::MAX.to_bits().into()),
        _ => (52, f64::MAX.to_bits()),
    }
}

/// The magnitude of a narrow float's code, as if its exponents had no end.
fn magnitude(ty: Type, code: u64) -> f64 {
    let fraction = format(ty).0;
    let (exponent, bias) = (code >> fraction, (1 << (ty.bits() - fraction - 2)) - 1);
    let significand = code & ((1 << fraction) - 1) | u64::from(exponent > 0) << fraction;
    significand as f64 * f64::from_bits((1023 + exponent.max(1) - bias - u64::from(fraction)) << 52)
}

pub fn decode(ty: Type, bits: u64) -> f64 {
    let (code, largest) = (bits & ty.mask() >> 1, format(ty).1);
    let sign = if code == bits { 1.0 } else { -1.0 };
    match ty {
        F64 => f64::from_bits(bits),
        F32 => f32::from_bits(bits as u32).into(),
        _ if code <= largest => sign * magnitude(ty, code),
        _ if code == largest + 1 && ty != E4M3 => sign * f64::INFINITY,
        _ => f64::NAN,
    }
}

/// The nearest float, which for a narrow type is found by search.
pub fn encode(ty: Type, x: f64) -> u64 {
    match ty {
        F64 => x.to_bits(),
        F32 => (x as f32).to_bits().into(),
        _ if x.is_nan() => ty.mask() >> 1,
        _ => {
            let (mut low, mut high) = (0, format(ty).1 + u64::from(ty.bits() == 16));
            while low < high {
                let code = (low + high) / 2;
                let border = (magnitude(ty, code) + magnitude(ty, code + 1)) / 2.0;
                if x.abs() < border || x.abs() == border && code % 2 == 0 {
                    high = code
                } else {
                    low = code + 1
                }
            }
            low | u64::from(x.is_sign_negative()) << (ty.bits() - 1)
        }
    }
}

pub fn is_nan(value: Constant) -> bool {
    value.ty().is_float() && decode(value.ty(), value.bits()).is_nan()
}

macro_rules! integer {
    ($T:ty, $Double:ty, $expr:expr, $bits:expr) => {{
        let (a, b, amount) = ($bits[0] as $T, $bits[1] as $T, $bits[1] as u32);
        (match $expr {
            Expr::Unary(Unary::Neg, _) => a.wrapping_neg(),
            Expr::Unary(Unary::Abs, _) => a.max(a.wrapping_neg()),
            Expr::Unary(Unary::Not, _) => !a,
            Expr::Unary(Unary::CountOnes, _) => a.count_ones() as $T,
            Expr::Unary(Unary::LeadingZeros, _) => a.leading_zeros() as $T,
            Expr::Unary(Unary::ReverseBits, _) => a.reverse_bits(),
            Expr::Binary(op, ..) => match op {
                Binary::Add => a.wrapping_add(b),
                Binary::Sub => a.wrapping_sub(b),
                Binary::Mul => a.wrapping_mul(b),
                Binary::MulHigh => ((a as $Double * b as $Double) >> <$T>::BITS) as $T,
                Binary::Div if b == 0 => 0,
                Binary::Div => a.wrapping_div(b),
                Binary::Rem if b == 0 => a,
                Binary::Rem => a.wrapping_rem(b),
                Binary::Min => a.min(b),
                Binary::Max => a.max(b),
                Binary::AbsDiffBytes => panic!("it is for bytes, and has a test of its own"),
                Binary::And => a & b,
                Binary::Or => a | b,
                Binary::Xor => a ^ b,
                Binary::Shl => a.unbounded_shl(amount),
                Binary::Shr => a.unbounded_shr(amount),
            },
            Expr::Compare(op, ..) => compare(op, a, b).into(),
            other => panic!("{other:?} has no meaning for integers"),
        }) as u64
    }};
}

macro_rules! float {
    ($T:ty, $expr:expr, $bits:expr) => {{
        let [a, b, c] = $bits.map(|bits| <$T>::from_bits(bits as _));
        match $expr {
            Expr::Compare(op, ..) => compare(op, a, b).into(),
            other => u64::from(<$T>::to_bits(match other {
                Expr::Unary(Unary::Neg, _) => -a,
                Expr::Unary(Unary::Abs, _) => a.abs(),
                Expr::Unary(Unary::Sqrt, _) => a.sqrt(),
                Expr::Unary(Unary::Floor, _) => a.floor(),
                Expr::Unary(Unary::Ceil, _) => a.ceil(),
                Expr::Unary(Unary::Trunc, _) => a.trunc(),
                Expr::Unary(Unary::RoundEven, _) => a.round_ties_even(),
                Expr::Binary(Binary::Add, ..) => a + b,
                Expr::Binary(Binary::Sub, ..) => a - b,
                Expr::Binary(Binary::Mul, ..) => a * b,
                Expr::Binary(Binary::Div, ..) => a / b,
                Expr::Binary(Binary::Min | Binary::Max, ..) if a.is_nan() || b.is_nan() => {
                    <$T>::NAN
                }
                Expr::Binary(Binary::Min, ..) => std::cmp::min_by(a, b, <$T>::total_cmp),
                Expr::Binary(Binary::Max, ..) => std::cmp::max_by(a, b, <$T>::total_cmp),
                Expr::Fma(..) => a.mul_add(b, c),
                _ => panic!("{other:?} has no exact meaning for floats"),
            })),
        }
    }};
}

fn compare<T: PartialOrd>(op: Compare, a: T, b: T) -> bool {
    match op {
        Compare::Eq => a == b,
        Compare::Ne => a != b,
        Compare::Lt => a < b,
        Compare::Le => a <= b,
    }
}

fn cast(a: Constant, to: Type) -> u64 {
    if !a.ty().is_float() {
        return match to {
            F32 => (a.integer() as f32).to_bits().into(),
            F64 => (a.integer() as f64).to_bits(),
            _ => a.integer() as u64,
        };
    }
    let x = decode(a.ty(), a.bits());
    match to {
        U32 => (x as u32).into(),
        I32 => x as i32 as u64,
        U64 => x as u64,
        I64 => x as i64 as u64,
        _ if to == a.ty() => a.bits(),
        _ => encode(to, x),
    }
}

/// The result of an expression that is not an approximation.
pub fn exact(expr: Expr, ty: Type, operands: [Constant; 3]) -> Constant {
    let bits = [operands[0].bits(), operands[1].bits(), operands[2].bits()];
    let result = match (expr, operands[0].ty()) {
        (Expr::Select(..), _) => bits[if bits[0] == 1 { 1 } else { 2 }],
        (Expr::Cast(_), _) => cast(operands[0], ty),
        (Expr::Bitcast(_), _) => bits[0],
        (Expr::Pack(..), half) => bits[0] | bits[1] << half.bits(),
        (Expr::Extract(_, half), _) => bits[0] >> (u32::from(half) * ty.bits()),
        (_, Bool | U32) => integer!(u32, u64, expr, bits),
        (_, I32) => integer!(i32, i64, expr, bits),
        (_, U64) => integer!(u64, u128, expr, bits),
        (_, I64) => integer!(i64, i128, expr, bits),
        (_, F32) => float!(f32, expr, bits),
        _ => float!(f64, expr, bits),
    };
    Constant::new(ty, result)
}

/// The true value of an approximation, and whether `got` is within the bound that [`Unary`] states.
pub fn approximate(op: Unary, x: f64, got: f64) -> (f64, bool) {
    let (least, flushes) = (f64::from(f32::MIN_POSITIVE), op != Unary::TanhApprox);
    let x = if flushes && x.abs() < least {
        0f64.copysign(x)
    } else {
        x
    };
    let relative = |truth: f64, power: i32| (truth, truth.abs() * 2f64.powi(power));
    let (truth, bound) = match op {
        Unary::Exp2Approx => relative(x.exp2(), -22),
        Unary::Log2Approx => (x.log2(), x.log2().abs().max(1.0) * 2f64.powi(-22)),
        Unary::RecipApprox => relative(x.recip(), -23),
        Unary::RsqrtApprox => relative(x.sqrt().recip(), -22),
        Unary::SinApprox | Unary::CosApprox if x.abs() > std::f64::consts::PI => {
            return (f64::NAN, true);
        }
        Unary::SinApprox => (x.sin(), 2f64.powi(-20)),
        Unary::CosApprox => (x.cos(), 2f64.powi(-20)),
        Unary::TanhApprox => relative(x.tanh(), -10),
        _ => panic!("{op:?} is exact"),
    };
    let is_right = if truth.is_nan() {
        got.is_nan()
    } else if (truth as f32).is_infinite() {
        got == f64::from(truth as f32)
    } else if flushes && got.abs() < least {
        got == 0.0 && truth.abs() - bound < least
    } else {
        (got - truth).abs() <= bound
    };
    (truth, is_right)
}

pub const EDGES: usize = 24;

/// The values at which a type's operations change their behaviour.
pub fn edges(ty: Type) -> [Constant; EDGES] {
    let (all, sign) = (ty.mask(), 1 << (ty.bits() - 1));
    let bits = if ty.is_float() {
        let ((fraction, largest), near) = (format(ty), |x| encode(ty, x));
        let [a, b, c, d, e, f] = [0.5, -0.5, 1.5, 2.5, -2.5, 3.0].map(near);
        let [g, h, i, j, k, l] = [31, 32, 63, 64, 16, -24].map(|power| near(2f64.powi(power)));
        #[rustfmt::skip]
        let bits = [
            0, sign, near(1.0), near(-1.0), all >> 1, largest + 1, sign | (largest + 1), largest, 1, 1 << fraction,
            sign | ((1 << fraction) - 1), near(1.0) + 1, a, b, c, d, e, f, g, h, sign | i, j, k, l,
        ];
        bits
    } else {
        #[rustfmt::skip]
        let bits = [
            0, 1, all, sign, sign - 1, 7, 32, 64, 2, 3, 31, 33, 63, 65, 255, 256, all - 1, sign + 1, all ^ 6,
            0xffff_ffff, 1 << 32, (1 << 24) + 1, (1 << 53) + 1, (1 << 60) + (1 << 36) + 1,
        ];
        bits
    };
    bits.map(|bits| Constant::new(ty, bits))
}

/// Any bits, or a number of moderate size. Floats often have short fractions, which narrower types
/// see as ties.
pub fn random(ty: Type, rng: &mut Rng) -> Constant {
    let bits = match rng.u8(..4) {
        0 => rng.u64(..),
        _ if !ty.is_float() => (rng.i64(..) >> rng.u32(64 - ty.bits()..64)) as u64,
        kind => {
            let power = if kind == 1 {
                rng.i32(-28..66)
            } else {
                rng.i32(-9..9)
            };
            let bits = encode(ty, (4.0 * rng.f64() - 2.0) * 2f64.powi(power));
            let dropped = format(ty)
                .0
                .saturating_sub([3, 4, 8, 11, 24, 52, 52, 52][rng.usize(..8)]);
            bits >> dropped << dropped
        }
    };
    Constant::new(ty, bits)
}
