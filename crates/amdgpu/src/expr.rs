//! Pure expressions. Where LLVM leaves a result undefined and the IR does not, the operands are
//! guarded, unless their facts rule that case out.

use warploom_ir::{Binary, Compare, Expr, Facts, Type, Unary, Value};

use crate::emitter::{Emitter, Operand, type_name};

/// The name of an instruction for the signedness of `ty`, such as `sdiv` for `div`.
pub(crate) fn signed(name: &str, ty: Type) -> String {
    format!("{}{name}", if ty.is_signed() { 's' } else { 'u' })
}

impl Emitter<'_> {
    pub(crate) fn expr(&mut self, expr: Expr, ty: Type) -> Operand {
        match expr {
            Expr::Argument(_) | Expr::ResidentBlocks => {
                unreachable!("the verifier keeps the host's inputs out of the body")
            }
            Expr::Special(special) => self.special(special),
            Expr::Unary(op, a) if ty.is_float() => self.float_unary(op, &self.operand(a)),
            Expr::Unary(op, a) => self.integer_unary(op, &self.operand(a)),
            Expr::Binary(op, a, b) if ty.is_float() => {
                self.float_binary(op, &self.operand(a), &self.operand(b))
            }
            Expr::Binary(op, a, b) => self.integer_binary(op, a, b),
            Expr::Compare(op, a, b) => {
                let test = match (op, a.ty()) {
                    (Compare::Eq, Type::F32 | Type::F64) => "fcmp oeq",
                    (Compare::Ne, Type::F32 | Type::F64) => "fcmp une",
                    (Compare::Lt, Type::F32 | Type::F64) => "fcmp olt",
                    (Compare::Le, Type::F32 | Type::F64) => "fcmp ole",
                    (Compare::Eq, _) => "icmp eq",
                    (Compare::Ne, _) => "icmp ne",
                    (Compare::Lt, ty) => &format!("icmp {}", signed("lt", ty)),
                    (Compare::Le, ty) => &format!("icmp {}", signed("le", ty)),
                };
                self.compare(test, &self.operand(a), &self.operand(b))
            }
            Expr::Fma(a, b, c) => {
                let operands = [a, b, c].map(|value| self.operand(value));
                self.overloaded("fma", &operands.each_ref())
            }
            // The instruction names each byte by a byte, and takes the high word first.
            Expr::PermuteBytes(low, high, selector) => {
                let mut selector = self.immediate("and", &self.operand(selector), 0x7777);
                for (shift, mask) in [(8, 0x00ff_00ff), (4, 0x0f0f_0f0f)] {
                    let shifted = self.immediate("shl", &selector, shift);
                    let both = self.binary("or", &selector, &shifted);
                    selector = self.immediate("and", &both, mask);
                }
                let [low, high] = [low, high].map(|value| self.operand(value));
                self.intrinsic("i32", "amdgcn.perm", &[&high, &low, &selector])
            }
            // The verifier refuses pairs of `bf16`.
            Expr::FmaPairs(_, a, b, c) => {
                let pairs = [a, b, c]
                    .map(|word| self.convert("bitcast", &self.operand(word), "<2 x half>"));
                let result = self.intrinsic("<2 x half>", "fma.v2f16", &pairs.each_ref());
                self.convert("bitcast", &result, "i32")
            }
            Expr::MaxPairs(..) => unreachable!("the verifier refuses maxima of pairs"),
            Expr::Select(condition, a, b) => {
                let [condition, a, b] = [condition, a, b].map(|value| self.operand(value));
                self.select(&condition, &a, &b)
            }
            Expr::Cast(a) => self.cast(a, ty),
            Expr::Bitcast(a) => self.convert("bitcast", &self.operand(a), type_name(ty)),
            Expr::Pack(low, high) => {
                let pair = self.vector(&[self.operand(low), self.operand(high)]);
                self.convert("bitcast", &pair, type_name(ty))
            }
            Expr::Extract(a, half) => {
                let ty = type_name(ty);
                let pair = self.convert("bitcast", &self.operand(a), &format!("<2 x {ty}>"));
                self.extract(&pair, ty, half.into())
            }
        }
    }

    fn cast(&mut self, value: Value, to: Type) -> Operand {
        let from = value.ty();
        let a = self.operand(value);
        if from == to {
            return a;
        }
        if from.is_float() || to.is_float() {
            return self.float_cast(&a, from, to);
        }
        let opcode = match from.is_signed() {
            _ if to.bits() < from.bits() => "trunc",
            true => "sext",
            false => "zext",
        };
        self.convert(opcode, &a, type_name(to))
    }

    fn integer_unary(&mut self, op: Unary, a: &Operand) -> Operand {
        // It says that the least integer, or zero, has a result too.
        let no_poison = &Operand::flag(false);
        match op {
            Unary::Neg => self.binary("sub", &a.like(0), a),
            Unary::Abs => self.overloaded("abs", &[a, no_poison]),
            Unary::CountOnes => self.overloaded("ctpop", &[a]),
            Unary::LeadingZeros => self.overloaded("ctlz", &[a, no_poison]),
            Unary::ReverseBits => self.overloaded("bitreverse", &[a]),
            Unary::Not => self.immediate("xor", a, -1),
            _ => unreachable!("the verifier refuses {op:?} of an integer"),
        }
    }

    fn integer_binary(&mut self, op: Binary, left: Value, right: Value) -> Operand {
        let ty = left.ty();
        let [a, b] = &[left, right].map(|value| self.operand(value));
        match op {
            Binary::Add => self.binary("add", a, b),
            Binary::Sub => self.binary("sub", a, b),
            Binary::Mul => {
                let [a, b] = &[left, right].map(|factor| self.narrowed(factor));
                self.binary("mul", a, b)
            }
            Binary::MulHigh => {
                let extend = if ty.is_signed() { "sext" } else { "zext" };
                let wide = format!("i{}", 2 * ty.bits());
                let [a, b] = &[a, b].map(|factor| self.convert(extend, factor, &wide));
                let product = self.binary("mul", a, b);
                let high = self.immediate("lshr", &product, ty.bits());
                self.convert("trunc", &high, type_name(ty))
            }
            Binary::Div => self.quotient(left, right),
            Binary::Rem => {
                let quotient = self.quotient(left, right);
                let product = self.binary("mul", &quotient, b);
                self.binary("sub", a, &product)
            }
            Binary::AbsDiffBytes => {
                let [a, b] = &[a, b].map(|word| self.convert("bitcast", word, "<4 x i8>"));
                let is_less = self.compute("<4 x i1>", &format!("icmp ult {a}, {}", b.name));
                let [up, down] =
                    [[b, a], [a, b]].map(|[from, less]| self.binary("sub", from, less));
                let bytes = self.select(&is_less, &up, &down);
                self.convert("bitcast", &bytes, type_name(ty))
            }
            Binary::Min => self.overloaded(&signed("min", ty), &[a, b]),
            Binary::Max => self.overloaded(&signed("max", ty), &[a, b]),
            Binary::And => self.binary("and", a, b),
            Binary::Or => self.binary("or", a, b),
            Binary::Xor => self.binary("xor", a, b),
            Binary::Shl => self.shift("shl", left, right),
            Binary::Shr if ty.is_signed() => self.shift("ashr", left, right),
            Binary::Shr => self.shift("lshr", left, right),
        }
    }

    /// A factor, in a form that shows LLVM when a 64-bit product needs one instruction and not three.
    fn narrowed(&mut self, value: Value) -> Operand {
        let factor = self.operand(value);
        let is_narrow = value.ty().bits() == 64 && self.kernel.facts(value).fits(Type::U32);
        if is_narrow && !matches!(value, Value::Constant(_)) {
            self.immediate("and", &factor, u32::MAX)
        } else {
            factor
        }
    }

    fn quotient(&mut self, dividend: Value, divisor: Value) -> Operand {
        let ty = dividend.ty();
        let Facts { min, max, .. } = self.kernel.facts(divisor);
        let a = self.operand(dividend);
        let b = self.operand(divisor);
        // Dividing by 0, or the least integer by −1, is undefined. Both results are products.
        let mut is_product = None;
        for special in [0, -1].into_iter().filter(|x| (min..=max).contains(x)) {
            let is_it = self.compare("icmp eq", &b, &b.like(special));
            is_product = Some(match &is_product {
                Some(is_other) => self.binary("or", is_other, &is_it),
                None => is_it,
            });
        }
        let Some(is_product) = is_product else {
            return self.binary(&signed("div", ty), &a, &b);
        };
        let safe = self.select(&is_product, &b.like(1), &b);
        let quotient = self.binary(&signed("div", ty), &a, &safe);
        let product = self.binary("mul", &a, &b);
        self.select(&is_product, &product, &quotient)
    }

    fn shift(&mut self, opcode: &str, value: Value, amount: Value) -> Operand {
        let bits = value.ty().bits();
        let is_bounded = self.kernel.facts(amount).max < bits.into();
        let a = self.operand(value);
        let amount = self.convert("zext", &self.operand(amount), &a.ty);
        let shifted = self.binary(opcode, &a, &amount);
        if is_bounded {
            return shifted;
        }
        let emptied = match opcode {
            "ashr" => self.immediate(opcode, &a, bits - 1),
            _ => a.like(0),
        };
        let is_within = self.compare("icmp ult", &amount, &a.like(bits));
        self.select(&is_within, &shifted, &emptied)
    }
}
