//! The types that each expression exists for.

use crate::{Binary, Expr, Special, Type, Unary};

pub(super) fn is_arithmetic(ty: Type) -> bool {
    ty.bits() >= 32
}

/// Whether `expr` exists for the types of its operands, with a result of type `ty`.
pub(crate) fn is_well_typed(expr: Expr, ty: Type) -> bool {
    let (integer, float) = (
        is_arithmetic(ty) && ty.is_integer(),
        is_arithmetic(ty) && ty.is_float(),
    );
    match expr {
        Expr::Argument(_) => true,
        Expr::Special(Special::Thread(axis) | Special::Block(axis) | Special::GridSize(axis)) => {
            axis < 3 && ty == Type::U32
        }
        Expr::ResidentBlocks | Expr::Special(_) => ty == Type::U32,
        Expr::Unary(op, a) => {
            a.ty() == ty
                && match op {
                    Unary::Neg | Unary::Abs => float || integer && ty.is_signed(),
                    Unary::Not => integer || ty == Type::Bool,
                    Unary::CountOnes | Unary::LeadingZeros | Unary::ReverseBits => integer,
                    _ if op.is_approximate() => ty == Type::F32,
                    _ => float,
                }
        }
        Expr::Binary(Binary::Shl | Binary::Shr, a, b) => {
            integer && a.ty() == ty && b.ty() == Type::U32
        }
        Expr::Binary(op, a, b) => {
            (a.ty(), b.ty()) == (ty, ty)
                && match op {
                    Binary::MulHigh | Binary::Rem => integer,
                    Binary::AbsDiffBytes => ty == Type::U32,
                    Binary::And | Binary::Or | Binary::Xor => integer || ty == Type::Bool,
                    _ => integer || float,
                }
        }
        Expr::Compare(_, a, b) => ty == Type::Bool && a.ty() == b.ty() && is_arithmetic(a.ty()),
        Expr::Fma(a, b, c) => float && [a, b, c].iter().all(|operand| operand.ty() == ty),
        Expr::PermuteBytes(a, b, c) => [ty, a.ty(), b.ty(), c.ty()] == [Type::U32; 4],
        Expr::FmaPairs(half, a, b, c) => {
            matches!(half, Type::F16 | Type::BF16) && [ty, a.ty(), b.ty(), c.ty()] == [Type::U32; 4]
        }
        Expr::MaxPairs(half, a, b) => {
            matches!(half, Type::F16 | Type::BF16) && [ty, a.ty(), b.ty()] == [Type::U32; 3]
        }
        Expr::Select(condition, a, b) => (condition.ty(), a.ty(), b.ty()) == (Type::Bool, ty, ty),
        Expr::Cast(a) => {
            let from = a.ty();
            from == ty
                || from.is_integer() && ty.is_integer()
                || is_arithmetic(from) && is_arithmetic(ty)
                || from.widened() == ty
                || ty.widened() == from
        }
        Expr::Bitcast(a) => a.ty().bits() == ty.bits(),
        Expr::Pack(low, high) => {
            low.ty() == high.ty() && Type::unsigned(2 * low.ty().bits()) == Some(ty)
        }
        Expr::Extract(a, half) => half < 2 && Type::unsigned(2 * ty.bits()) == Some(a.ty()),
    }
}
