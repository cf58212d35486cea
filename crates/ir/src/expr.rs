//! Pure expressions. [`crate::eval`] is their exact meaning.

use crate::{Type, Value};

/// A computation with no effect, defined for all operands. Its result type is that of the value it
/// defines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Expr {
    /// The caller's argument of this index.
    Argument(u32),
    /// How many blocks of this kernel the device holds at once: a `u32`, at least one cluster, in
    /// whole clusters.
    ResidentBlocks,
    /// A `u32` that says where the thread is.
    Special(Special),
    /// An operation on one value. The result has its type.
    Unary(Unary, Value),
    /// An operation on two values of one type. The result has that type.
    Binary(Binary, Value, Value),
    /// A comparison of two values of one arithmetic type.
    Compare(Compare, Value, Value),
    /// `a * b + c` in `f32` or `f64`, rounded once. Nothing else is ever fused.
    Fma(Value, Value, Value),
    /// The same for both halves of `u32`s at once, each an `f16` or a `bf16`.
    FmaPairs(Type, Value, Value, Value),
    /// [`Binary::Max`] of such pairs. It needs [`Feature::Bf16`](crate::Feature::Bf16) for either type.
    MaxPairs(Type, Value, Value),
    /// A `u32` of four of the eight bytes of the first two operands, the first's being 0 to 3. Each byte
    /// is named by the low three bits of a nibble of the third: CUDA's `__byte_perm`.
    PermuteBytes(Value, Value, Value),
    /// The second operand if the first is true, else the third.
    Select(Value, Value, Value),
    /// A conversion as by Rust's `as`: integers wrap; floats round to nearest even; a float becomes
    /// an integer toward zero, saturating, with NaN as zero. The 8-bit floats saturate to their
    /// largest finite value.
    ///
    /// It exists between integers, between arithmetic types, and between `f32` and the narrower
    /// floats.
    Cast(Value),
    /// The same bits as another type of the same width.
    Bitcast(Value),
    /// The unsigned integer whose low and high halves are the bits of these two values of one type.
    Pack(Value, Value),
    /// Half 0 (low) or 1 (high) of an unsigned integer, as any type of that width.
    Extract(Value, u8),
}

/// Where a thread is. An axis is 0, 1 or 2.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Special {
    /// The thread's coordinate in its block.
    Thread(u8),
    /// The block's coordinate in the grid.
    Block(u8),
    /// The number of blocks in the grid.
    GridSize(u8),
    /// The thread's place in its warp. Warps are cut from a block with axis 0 fastest.
    Lane,
    /// The warp's place in its block. The compiler knows that it is the same across the warp.
    Warp,
    /// The block's place in its cluster. Clusters are consecutive blocks along axis 0.
    ClusterRank,
}

/// An operation on one value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unary {
    /// Negation of a float, or of a signed integer, wrapping.
    Neg,
    /// The magnitude of a float, or of a signed integer, wrapping.
    Abs,
    /// The complement of an integer or a `bool`.
    Not,
    /// The number of set bits of an integer.
    CountOnes,
    /// The number of clear bits above an integer's highest set one.
    LeadingZeros,
    /// An integer's bits in reverse order.
    ReverseBits,
    /// The correctly rounded square root.
    Sqrt,
    /// A float rounded down to a whole number.
    Floor,
    /// A float rounded up to a whole number.
    Ceil,
    /// A float rounded toward zero to a whole number.
    Trunc,
    /// A float rounded to the nearest whole number, ties to even.
    RoundEven,
    /// 2ˣ in `f32`, within 2⁻²² relative. Like all approximations but tanh, it flushes subnormals
    /// to zero.
    Exp2Approx,
    /// log₂ x in `f32`, within 2⁻²² absolute or relative, whichever is more.
    Log2Approx,
    /// 1/x in `f32`, within 2⁻²³ relative.
    RecipApprox,
    /// 1/√x in `f32`, within 2⁻²² relative.
    RsqrtApprox,
    /// sin x in `f32`, within 2⁻²⁰ absolute on [−π, π].
    SinApprox,
    /// cos x in `f32`, within 2⁻²⁰ absolute on [−π, π].
    CosApprox,
    /// tanh x in `f32`, within 2⁻¹⁰ relative.
    TanhApprox,
}

impl Unary {
    /// Every one.
    pub const ALL: [Self; 18] = [
        Self::Neg,
        Self::Abs,
        Self::Not,
        Self::CountOnes,
        Self::LeadingZeros,
        Self::ReverseBits,
        Self::Sqrt,
        Self::Floor,
        Self::Ceil,
        Self::Trunc,
        Self::RoundEven,
        Self::Exp2Approx,
        Self::Log2Approx,
        Self::RecipApprox,
        Self::RsqrtApprox,
        Self::SinApprox,
        Self::CosApprox,
        Self::TanhApprox,
    ];

    /// Whether a GPU only approximates it.
    pub const fn is_approximate(self) -> bool {
        use Unary::*;
        matches!(
            self,
            Exp2Approx
                | Log2Approx
                | RecipApprox
                | RsqrtApprox
                | SinApprox
                | CosApprox
                | TanhApprox
        )
    }
}

/// An operation on two values. Integers wrap, and floats round to nearest even and keep subnormals.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binary {
    /// The sum.
    Add,
    /// The difference.
    Sub,
    /// The product.
    Mul,
    /// The high half of the full product of integers.
    MulHigh,
    /// The quotient. For integers it is rounded toward zero, and `x / 0` is 0.
    Div,
    /// The remainder of integers, `x - x / y * y`.
    Rem,
    /// The smaller, with −0 below +0. NaN if either is.
    Min,
    /// The larger, with −0 below +0. NaN if either is.
    Max,
    /// The absolute difference of each pair of bytes of `u32`s: CUDA's `__vabsdiffu4`.
    AbsDiffBytes,
    /// Conjunction of integers or `bool`s.
    And,
    /// Disjunction of integers or `bool`s.
    Or,
    /// Exclusive disjunction of integers or `bool`s.
    Xor,
    /// A left shift. The amount is a `u32` whatever is shifted, and one past the width shifts
    /// everything out.
    Shl,
    /// A right shift, arithmetic for signed types. The amount is as for [`Binary::Shl`].
    Shr,
}

/// A comparison. With a NaN, only `Ne` is true.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Compare {
    /// `==`
    Eq,
    /// `!=`
    Ne,
    /// `<`
    Lt,
    /// `<=`
    Le,
}

impl Expr {
    /// The same expression over other operands.
    pub fn map(self, mut f: impl FnMut(Value) -> Value) -> Self {
        match self {
            Self::Argument(_) | Self::ResidentBlocks | Self::Special(_) => self,
            Self::Unary(op, a) => Self::Unary(op, f(a)),
            Self::Binary(op, a, b) => Self::Binary(op, f(a), f(b)),
            Self::Compare(op, a, b) => Self::Compare(op, f(a), f(b)),
            Self::Fma(a, b, c) => Self::Fma(f(a), f(b), f(c)),
            Self::FmaPairs(half, a, b, c) => Self::FmaPairs(half, f(a), f(b), f(c)),
            Self::MaxPairs(half, a, b) => Self::MaxPairs(half, f(a), f(b)),
            Self::PermuteBytes(a, b, c) => Self::PermuteBytes(f(a), f(b), f(c)),
            Self::Select(a, b, c) => Self::Select(f(a), f(b), f(c)),
            Self::Cast(a) => Self::Cast(f(a)),
            Self::Bitcast(a) => Self::Bitcast(f(a)),
            Self::Pack(a, b) => Self::Pack(f(a), f(b)),
            Self::Extract(a, half) => Self::Extract(f(a), half),
        }
    }

    /// Calls `f` with each operand.
    pub fn for_each_operand(self, mut f: impl FnMut(Value)) {
        self.map(|value| {
            f(value);
            value
        });
    }
}
