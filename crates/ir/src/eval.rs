//! The exact meaning of each pure expression, on one scalar at a time.
//!
//! Constant folding and the host's part of a launch use it, and the back ends agree with it bit for
//! bit, NaN payloads and approximations aside. Operands are taken to have the types that
//! [`crate::verify`] asks for.

use half::{bf16, f16};

use crate::{Binary, Compare, Constant, Expr, Type, Unary, Value};

/// The value of `expr` as a `ty`, or `None` if it depends on more than its operands.
#[inline]
pub fn expr(expr: Expr, ty: Type, operand: impl Fn(Value) -> Constant) -> Option<Constant> {
    Some(match expr {
        Expr::Argument(_) | Expr::ResidentBlocks | Expr::Special(_) => return None,
        Expr::Unary(op, a) => unary(op, operand(a)),
        Expr::Binary(op, a, b) => binary(op, operand(a), operand(b)),
        Expr::Compare(op, a, b) => {
            Constant::new(Type::Bool, compare(op, operand(a), operand(b)).into())
        }
        Expr::Fma(a, b, c) => fma(operand(a), operand(b), operand(c)),
        Expr::PermuteBytes(a, b, c) => {
            let [a, b, c] = [a, b, c].map(|value| operand(value).bits() as u32);
            Constant::new(ty, permute_bytes(a, b, c).into())
        }
        Expr::FmaPairs(half, a, b, c) => Constant::new(
            ty,
            fma_pairs(half, [a, b, c].map(|value| operand(value).bits())),
        ),
        Expr::MaxPairs(half, a, b) => Constant::new(
            ty,
            max_pairs(half, [a, b].map(|value| operand(value).bits())),
        ),
        Expr::Select(condition, a, b) => {
            operand(if operand(condition).bits() != 0 { a } else { b })
        }
        Expr::Cast(a) => cast(operand(a), ty),
        Expr::Bitcast(a) => Constant::new(ty, operand(a).bits()),
        Expr::Pack(low, high) => Constant::new(
            ty,
            operand(low).bits() | operand(high).bits() << (ty.bits() / 2),
        ),
        Expr::Extract(a, half) => {
            Constant::new(ty, operand(a).bits() >> (ty.bits() * u32::from(half)))
        }
    })
}

/// The exact value of a float of any type.
#[inline]
pub fn to_f64(a: Constant) -> f64 {
    match a.ty() {
        Type::E4M3 => E4M3.decode(a.bits() as u8),
        Type::E5M2 => f16::from_bits((a.bits() as u16) << 8).to_f64(),
        Type::F16 => f16::from_bits(a.bits() as u16).to_f64(),
        Type::BF16 => bf16::from_bits(a.bits() as u16).to_f64(),
        Type::F32 => f32::from_bits(a.bits() as u32).into(),
        _ => f64::from_bits(a.bits()),
    }
}

/// The float of type `ty` that is nearest to `x`, ties to even. The 8-bit floats saturate.
#[inline]
pub fn from_f64(ty: Type, x: f64) -> Constant {
    let bits = match ty {
        Type::E4M3 => E4M3.encode(x).into(),
        Type::E5M2 => E5M2.encode(x).into(),
        Type::F16 => f16::from_f32(round_to_odd(x)).to_bits().into(),
        Type::BF16 => bf16::from_f32(round_to_odd(x)).to_bits().into(),
        Type::F32 => (x as f32).to_bits().into(),
        _ => x.to_bits(),
    };
    Constant::new(ty, bits)
}

/// `x` truncated to `f32`, with the last bit set if any was lost. Rounding that to a narrower type
/// rounds `x` once.
fn round_to_odd(x: f64) -> f32 {
    let nearest = x as f32;
    if f64::from(nearest) == x || x.is_nan() {
        return nearest;
    }
    f32::from_bits((nearest.to_bits() - u32::from(f64::from(nearest).abs() > x.abs())) | 1)
}

/// An 8-bit float format.
struct Float8 {
    fraction_bits: i32,
    /// The exponent of the smallest normal number.
    least_exponent: i32,
    largest: f64,
}

const E4M3: Float8 = Float8 {
    fraction_bits: 3,
    least_exponent: -6,
    largest: 448.0,
};
const E5M2: Float8 = Float8 {
    fraction_bits: 2,
    least_exponent: -14,
    largest: 57_344.0,
};

impl Float8 {
    const NAN: u8 = 0x7f;

    fn encode(&self, x: f64) -> u8 {
        if x.is_nan() {
            return Self::NAN;
        }
        let magnitude = x.abs().min(self.largest);
        let exponent = libm::ilogb(magnitude).max(self.least_exponent);
        // The leading bit of the significand carries into the exponent field, as does rounding up.
        let significand =
            libm::scalbn(magnitude, self.fraction_bits - exponent).round_ties_even() as i32;
        let sign = u8::from(x.is_sign_negative()) << 7;
        sign | (((exponent - self.least_exponent) << self.fraction_bits) + significand) as u8
    }

    fn decode(&self, bits: u8) -> f64 {
        if bits & 0x7f == Self::NAN {
            return f64::NAN;
        }
        let code = i32::from(bits & 0x7f);
        let binade = ((code >> self.fraction_bits) - 1).max(0);
        let significand = code - (binade << self.fraction_bits);
        let magnitude = libm::scalbn(
            significand.into(),
            binade + self.least_exponent - self.fraction_bits,
        );
        if bits & 0x80 == 0 {
            magnitude
        } else {
            -magnitude
        }
    }
}

/// See [`Expr::Unary`]. An approximation gives the nearest `f32` to the true value.
pub fn unary(op: Unary, a: Constant) -> Constant {
    let (ty, bits) = (a.ty(), a.bits());
    if !ty.is_float() {
        let unused = 64 - ty.bits();
        return Constant::new(
            ty,
            match op {
                Unary::Neg => bits.wrapping_neg(),
                Unary::Abs => a.integer().unsigned_abs() as u64,
                Unary::CountOnes => bits.count_ones().into(),
                Unary::LeadingZeros => (bits.leading_zeros() - unused).into(),
                Unary::ReverseBits => bits.reverse_bits() >> unused,
                _ => !bits,
            },
        );
    }
    let flushes = op.is_approximate() && op != Unary::TanhApprox;
    let flush = |x: f64| {
        if flushes && x.abs() < f32::MIN_POSITIVE.into() {
            0f64.copysign(x)
        } else {
            x
        }
    };
    let x = flush(to_f64(a));
    from_f64(
        ty,
        flush(match op {
            Unary::Neg => -x,
            Unary::Abs => x.abs(),
            Unary::Sqrt => x.sqrt(),
            Unary::Floor => x.floor(),
            Unary::Ceil => x.ceil(),
            Unary::Trunc => x.trunc(),
            Unary::RoundEven => x.round_ties_even(),
            Unary::Exp2Approx => libm::exp2(x),
            Unary::Log2Approx => libm::log2(x),
            Unary::RecipApprox => x.recip(),
            Unary::RsqrtApprox => x.sqrt().recip(),
            Unary::SinApprox => libm::sin(x),
            Unary::CosApprox => libm::cos(x),
            Unary::TanhApprox => libm::tanh(x),
            Unary::Not | Unary::CountOnes | Unary::LeadingZeros | Unary::ReverseBits => f64::NAN,
        }),
    )
}

/// See [`Expr::Binary`].
#[inline]
pub fn binary(op: Binary, a: Constant, b: Constant) -> Constant {
    let ty = a.ty();
    if ty.is_float() {
        // f64 has over twice the digits of f32, so rounding twice is the same as rounding once.
        let (x, y) = (to_f64(a), to_f64(b));
        return from_f64(
            ty,
            match op {
                Binary::Add => x + y,
                Binary::Sub => x - y,
                Binary::Mul => x * y,
                Binary::Div => x / y,
                Binary::Min => libm::fminimum(x, y),
                Binary::Max => libm::fmaximum(x, y),
                _ => f64::NAN,
            },
        );
    }
    let (x, y) = (a.integer(), b.integer());
    let result = match op {
        Binary::Add => x + y,
        Binary::Sub => x - y,
        Binary::Mul => x.wrapping_mul(y),
        Binary::MulHigh => x.wrapping_mul(y) >> ty.bits(),
        Binary::Div => x.checked_div(y).unwrap_or(0),
        Binary::Rem => x.checked_rem(y).unwrap_or(x),
        Binary::Min => x.min(y),
        Binary::Max => x.max(y),
        Binary::AbsDiffBytes => abs_diff_bytes(x as u32, y as u32).into(),
        Binary::And => x & y,
        Binary::Or => x | y,
        Binary::Xor => x ^ y,
        Binary::Shl => x << y.clamp(0, 64),
        Binary::Shr => x >> y.clamp(0, 64),
    };
    Constant::new(ty, result as u64)
}

/// See [`Expr::Compare`].
#[inline]
pub fn compare(op: Compare, a: Constant, b: Constant) -> bool {
    let order = if a.ty().is_float() {
        to_f64(a).partial_cmp(&to_f64(b))
    } else {
        Some(a.integer().cmp(&b.integer()))
    };
    order.map_or(op == Compare::Ne, |order| match op {
        Compare::Eq => order.is_eq(),
        Compare::Ne => order.is_ne(),
        Compare::Lt => order.is_lt(),
        Compare::Le => order.is_le(),
    })
}

/// See [`Expr::Fma`].
pub fn fma(a: Constant, b: Constant, c: Constant) -> Constant {
    let [x, y, z] = [a, b, c].map(to_f64);
    from_f64(
        a.ty(),
        if a.ty() == Type::F32 {
            (x as f32).mul_add(y as f32, z as f32).into()
        } else {
            x.mul_add(y, z)
        },
    )
}

/// See [`Binary::AbsDiffBytes`].
#[inline]
pub fn abs_diff_bytes(a: u32, b: u32) -> u32 {
    let [a, b] = [a, b].map(u32::to_le_bytes);
    u32::from_le_bytes(std::array::from_fn(|byte| a[byte].abs_diff(b[byte])))
}

/// See [`Expr::PermuteBytes`].
#[inline]
pub fn permute_bytes(low: u32, high: u32, selector: u32) -> u32 {
    let bytes = (u64::from(high) << 32 | u64::from(low)).to_le_bytes();
    u32::from_le_bytes([0, 4, 8, 12].map(|shift| bytes[(selector >> shift & 7) as usize]))
}

/// See [`Expr::MaxPairs`].
pub fn max_pairs(half: Type, words: [u64; 2]) -> u64 {
    let [low, high] = [0, 16].map(|shift| {
        let [a, b] = words.map(|word| cast(Constant::new(half, word >> shift), Type::F32));
        cast(binary(Binary::Max, a, b), half).bits()
    });
    high << 16 | low
}

/// See [`Expr::FmaPairs`].
pub fn fma_pairs(half: Type, words: [u64; 3]) -> u64 {
    let [low, high] = [0, 16].map(|shift| {
        let [a, b, c] = words.map(|word| to_f64(Constant::new(half, word >> shift)));
        // The product is exact. What the sum loses goes into its last bit, so that rounding it
        // further rounds only once.
        let (product, sum) = (a * b, a * b + c);
        let lost = (product - (sum - (sum - product))) + (c - (sum - product));
        let is_kept = lost == 0.0 || !sum.is_finite() || sum.to_bits() & 1 == 1;
        from_f64(
            half,
            if is_kept {
                sum
            } else if lost > 0.0 {
                sum.next_up()
            } else {
                sum.next_down()
            },
        )
        .bits()
    });
    low | high << 16
}

/// See [`Expr::Cast`].
#[inline]
pub fn cast(a: Constant, to: Type) -> Constant {
    match (a.ty().is_float(), to.is_float()) {
        _ if a.ty() == to => a,
        (false, false) => Constant::new(to, a.integer() as u64),
        (false, true) if to == Type::F32 => from_f64(to, (a.integer() as f32).into()),
        (false, true) => from_f64(to, a.integer() as f64),
        (true, true) => from_f64(to, to_f64(a)),
        (true, false) => {
            let range = crate::Facts::any(to);
            Constant::new(to, (to_f64(a) as i128).clamp(range.min, range.max) as u64)
        }
    }
}
