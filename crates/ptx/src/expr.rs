//! Pure expressions. Every float instruction names its rounding, which stops ptxas from fusing it
//! with another.

use warploom_ir::{Binary, Compare, Expr, Feature, Special, Type, Unary, Value};

use crate::emitter::{Emitter, bits, suffix};

impl Emitter<'_> {
    /// Computes `expr` into the register `d`.
    pub(crate) fn expr(&mut self, d: &str, expr: Expr, ty: Type) {
        match expr {
            Expr::Argument(_) | Expr::ResidentBlocks => {
                unreachable!("the verifier keeps the host's inputs out of the body")
            }
            Expr::Special(special) => self.special(d, special),
            Expr::Unary(op, a) => self.unary(d, op, a),
            Expr::Binary(op, a, b) => self.binary(d, op, a, b),
            Expr::Compare(op, a, b) => {
                let test = match op {
                    Compare::Eq => "eq",
                    Compare::Ne if a.ty().is_float() => "neu",
                    Compare::Ne => "ne",
                    Compare::Lt => "lt",
                    Compare::Le => "le",
                };
                emit!(
                    self,
                    "setp.{test}.{} {d}, {}, {}",
                    suffix(a.ty()),
                    self.operand(a),
                    self.operand(b)
                );
            }
            Expr::Fma(a, b, c) => {
                emit!(
                    self,
                    "fma.rn.{ty} {d}, {}, {}, {}",
                    self.operand(a),
                    self.operand(b),
                    self.operand(c)
                )
            }
            Expr::PermuteBytes(a, b, selector) => {
                // A nibble's top bit would ask for the byte's sign.
                let selector = match selector.bits() {
                    Some(bits) => format!("{:#x}", bits & 0x7777),
                    None if self.kernel.facts(selector).bits & 0x8888 == 0 => {
                        self.operand(selector)
                    }
                    None => {
                        let selector = self.operand(selector);
                        self.compute(Type::U32, "and.b32", &format!("{selector}, 0x7777"))
                    }
                };
                let [a, b] = [a, b].map(|value| self.operand(value));
                emit!(self, "prmt.b32 {d}, {a}, {b}, {selector}")
            }
            Expr::FmaPairs(half, a, b, c) => {
                if half == Type::BF16 {
                    self.needs(Feature::Bf16);
                }
                let [a, b, c] = [a, b, c].map(|value| self.register(value));
                emit!(self, "fma.rn.{half}x2 {d}, {a}, {b}, {c}")
            }
            Expr::MaxPairs(half, a, b) => {
                self.needs(Feature::Bf16);
                let [a, b] = [a, b].map(|value| self.register(value));
                emit!(self, "max.NaN.{half}x2 {d}, {a}, {b}")
            }
            Expr::Select(condition, a, b) => {
                let [condition, a, b] = [condition, a, b].map(|value| self.operand(value));
                if ty == Type::Bool {
                    emit!(self, "mov.pred {d}, {b}");
                    emit!(self, "@{condition} mov.pred {d}, {a}");
                } else {
                    emit!(self, "selp.{} {d}, {a}, {b}, {condition}", bits(ty));
                }
            }
            Expr::Cast(a) if a.ty() != ty => self.cast(d, a, ty),
            Expr::Cast(a) | Expr::Bitcast(a) => {
                emit!(self, "mov.{} {d}, {}", bits(ty), self.operand(a))
            }
            Expr::Pack(low, high) => self.pack(d, low, high),
            Expr::Extract(a, half) if ty.bits() == 8 => {
                emit!(self, "shr.u16 {d}, {}, {}", self.operand(a), 8 * half)
            }
            Expr::Extract(a, 0) => emit!(
                self,
                "mov.{} {{{d}, _}}, {}",
                bits(a.ty()),
                self.register(a)
            ),
            Expr::Extract(a, _) => emit!(
                self,
                "mov.{} {{_, {d}}}, {}",
                bits(a.ty()),
                self.register(a)
            ),
        }
    }

    fn special(&mut self, d: &str, special: Special) {
        let axis = |name: &str, axis: u8| format!("%{name}.{}", char::from(b'x' + axis));
        let source = match special {
            Special::Thread(index) => axis("tid", index),
            Special::Block(index) => axis("ctaid", index),
            Special::GridSize(index) => axis("nctaid", index),
            Special::Lane => "%laneid".into(),
            Special::Warp => "%warp".into(),
            Special::ClusterRank if self.kernel.config.cluster == 1 => "0".into(),
            Special::ClusterRank => "%cluster_ctarank".into(),
        };
        emit!(self, "mov.u32 {d}, {source}");
    }

    fn unary(&mut self, d: &str, op: Unary, a: Value) {
        let (ty, a) = (a.ty(), self.operand(a));
        let opcode = match op {
            Unary::Neg => format!("neg.{}", suffix(ty)),
            Unary::Abs => format!("abs.{}", suffix(ty)),
            Unary::Not => format!("not.{}", bits(ty)),
            Unary::CountOnes | Unary::LeadingZeros => {
                let opcode = format!(
                    "{}.{}",
                    if op == Unary::CountOnes {
                        "popc"
                    } else {
                        "clz"
                    },
                    bits(ty)
                );
                let count = self.compute(Type::U32, &opcode, &a);
                return emit!(self, "cvt.u{}.u32 {d}, {count}", ty.bits());
            }
            Unary::ReverseBits => format!("brev.{}", bits(ty)),
            Unary::Sqrt => format!("sqrt.rn.{ty}"),
            Unary::Floor => format!("cvt.rmi.{ty}.{ty}"),
            Unary::Ceil => format!("cvt.rpi.{ty}.{ty}"),
            Unary::Trunc => format!("cvt.rzi.{ty}.{ty}"),
            Unary::RoundEven => format!("cvt.rni.{ty}.{ty}"),
            Unary::Exp2Approx => "ex2.approx.ftz.f32".into(),
            Unary::Log2Approx => "lg2.approx.ftz.f32".into(),
            Unary::RecipApprox => "rcp.approx.ftz.f32".into(),
            Unary::RsqrtApprox => "rsqrt.approx.ftz.f32".into(),
            Unary::SinApprox => "sin.approx.ftz.f32".into(),
            Unary::CosApprox => "cos.approx.ftz.f32".into(),
            Unary::TanhApprox => {
                self.needs_version((7, 0));
                "tanh.approx.f32".into()
            }
        };
        emit!(self, "{opcode} {d}, {a}");
    }

    fn binary(&mut self, d: &str, op: Binary, a: Value, b: Value) {
        let (ty, [left, right]) = (a.ty(), [a, b].map(|value| self.kernel.facts(value)));
        let is_bound = matches!(b, Value::Constant(bound) if ty == Type::F64 && f64::from_bits(bound.bits()).abs() > 0.0);
        let (a, b, typed) = (self.operand(a), self.operand(b), suffix(ty));
        let rounding = if ty.is_float() { ".rn" } else { "" };
        let opcode = match op {
            Binary::Add => format!("add{rounding}.{typed}"),
            Binary::Sub => format!("sub{rounding}.{typed}"),
            Binary::Mul if ty.is_float() => format!("mul.rn.{ty}"),
            Binary::Mul if ty.bits() == 64 && left.fits(Type::U32) && right.fits(Type::U32) => {
                let [a, b] = [a, b].map(|wide| self.compute(Type::U32, "cvt.u32.u64", &wide));
                return emit!(self, "mul.wide.u32 {d}, {a}, {b}");
            }
            Binary::Mul => format!("mul.lo.{typed}"),
            Binary::MulHigh => format!("mul.hi.{typed}"),
            Binary::Div if ty.is_float() => format!("div.rn.{ty}"),
            Binary::Div | Binary::Rem => {
                let (name, by_zero) = if op == Binary::Div {
                    ("div", "0")
                } else {
                    ("rem", a.as_str())
                };
                emit!(self, "{name}.{typed} {d}, {a}, {b}");
                if right.min <= 0 && 0 <= right.max {
                    let is_zero =
                        self.compute(Type::Bool, &format!("setp.eq.{typed}"), &format!("{b}, 0"));
                    emit!(self, "@{is_zero} mov.{} {d}, {by_zero}", bits(ty));
                }
                return;
            }
            Binary::Min | Binary::Max => {
                let name = if op == Binary::Min { "min" } else { "max" };
                // The form that propagates NaN came with bf16, for `f32` only.
                if ty == Type::F32 && self.kernel.target.has(Feature::Bf16) {
                    self.needs(Feature::Bf16);
                    return emit!(self, "{name}.NaN.f32 {d}, {a}, {b}");
                }
                // Against a bound that is neither NaN nor a zero, one comparison keeps a NaN.
                if is_bound {
                    let test = if op == Binary::Min { "gt" } else { "lt" };
                    let is_beyond = self.compute(
                        Type::Bool,
                        &format!("setp.{test}.f64"),
                        &format!("{a}, {b}"),
                    );
                    return emit!(self, "selp.f64 {d}, {b}, {a}, {is_beyond}");
                }
                emit!(self, "{name}.{typed} {d}, {a}, {b}");
                if ty.is_float() {
                    let is_nan =
                        self.compute(Type::Bool, &format!("setp.nan.{ty}"), &format!("{a}, {b}"));
                    emit!(
                        self,
                        "@{is_nan} mov.{} {d}, {:#x}",
                        bits(ty),
                        ty.mask() >> 1
                    );
                }
                return;
            }
            Binary::AbsDiffBytes => {
                let [a, b, zero] = [a, b, "0".into()].map(|it| self.compute(ty, "mov.b32", &it));
                return emit!(self, "vabsdiff4.u32.u32.u32 {d}, {a}, {b}, {zero}");
            }
            Binary::And => format!("and.{}", bits(ty)),
            Binary::Or => format!("or.{}", bits(ty)),
            Binary::Xor => format!("xor.{}", bits(ty)),
            Binary::Shl => format!("shl.{}", bits(ty)),
            Binary::Shr => format!("shr.{typed}"),
        };
        emit!(self, "{opcode} {d}, {a}, {b}");
    }

    fn cast(&mut self, d: &str, a: Value, to: Type) {
        let from = a.ty();
        if let (Type::BF16, Some(Expr::Extract(pair, half))) = (from, self.deferred(a)) {
            let pair = self.operand(pair);
            return if half == 0 {
                emit!(self, "shl.b32 {d}, {pair}, 16")
            } else {
                emit!(self, "and.b32 {d}, {pair}, 0xffff0000")
            };
        }
        if let (Type::E4M3 | Type::E5M2, Some(Expr::Extract(pair, half))) = (from, self.deferred(a))
        {
            // `ptxas` then converts the pair once for both.
            self.needs(Feature::Fp8);
            let pair = self.register(pair);
            let both = self.compute(Type::U32, &format!("cvt.rn.f16x2.{from}x2"), &pair);
            let moved = self.compute(Type::U32, "shr.u32", &format!("{both}, {}", 16 * half));
            let own = self.compute(Type::U16, "cvt.u16.u32", &moved);
            return emit!(self, "cvt.f32.f16 {d}, {own}");
        }
        let a = self.register(a);
        match (from, to) {
            (Type::BF16, _) => {
                let low = self.compute(Type::U32, "cvt.u32.u16", &a);
                emit!(self, "shl.b32 {d}, {low}, 16");
            }
            (Type::E4M3 | Type::E5M2, _) => {
                self.needs(Feature::Fp8);
                let pair = self.compute(Type::U32, &format!("cvt.rn.f16x2.{from}x2"), &a);
                let low = self.compute(Type::U16, "cvt.u16.u32", &pair);
                emit!(self, "cvt.f32.f16 {d}, {low}");
            }
            (_, Type::E4M3 | Type::E5M2) => {
                self.needs(Feature::Fp8);
                emit!(self, "cvt.rn.satfinite.{to}x2.f32 {d}, {a}, {a}");
            }
            _ if from.is_float() && to.is_integer() => {
                emit!(self, "cvt.rzi.{}.{from} {d}, {a}", suffix(to));
                // Only between 32-bit types does the instruction itself turn NaN into zero.
                if from.bits().max(to.bits()) == 64 {
                    let is_nan = self.compute(
                        Type::Bool,
                        &format!("setp.nan.{from}"),
                        &format!("{a}, {a}"),
                    );
                    emit!(self, "@{is_nan} mov.{} {d}, 0", bits(to));
                }
            }
            _ => {
                if to == Type::BF16 {
                    self.needs(Feature::Bf16);
                }
                let rounds = to.is_float() && (from.is_integer() || to.bits() < from.bits());
                emit!(
                    self,
                    "cvt{}.{}.{} {d}, {a}",
                    if rounds { ".rn" } else { "" },
                    suffix(to),
                    suffix(from)
                );
            }
        }
    }

    /// The type of the 8-bit float that an `f16` was converted from, its pair, and which half of that
    /// it is.
    fn float8_source(&self, value: Value) -> Option<(Type, Value, usize)> {
        let (Type::F16, Some(Expr::Cast(wide))) = (value.ty(), self.deferred(value)) else {
            return None;
        };
        let Some(Expr::Cast(narrow)) = self.kernel.expr(wide) else {
            return None;
        };
        match (narrow.ty(), self.deferred(narrow)?) {
            (ty @ (Type::E4M3 | Type::E5M2), Expr::Extract(pair, half)) => {
                Some((ty, pair, half as usize))
            }
            _ => None,
        }
    }

    fn pack(&mut self, d: &str, low: Value, high: Value) {
        let ty = low.ty();
        if let Some((from, pair, 0)) = self.float8_source(low)
            && self.float8_source(high) == Some((from, pair, 1))
        {
            self.needs(Feature::Fp8);
            emit!(self, "cvt.rn.f16x2.{from}x2 {d}, {}", self.register(pair));
        } else if let (Some(Expr::Cast(low)), Some(Expr::Cast(high))) =
            (self.deferred(low), self.deferred(high))
            && [low.ty(), high.ty()] == [Type::F32; 2]
            && self.kernel.target.has(Feature::Bf16)
        {
            let (feature, saturation) = match ty.bits() {
                8 => (Feature::Fp8, ".satfinite"),
                _ => (Feature::Bf16, ""),
            };
            self.needs(feature);
            emit!(
                self,
                "cvt.rn{saturation}.{ty}x2.f32 {d}, {}, {}",
                self.operand(high),
                self.operand(low)
            );
        } else if ty.bits() == 8 {
            let [low, high] = [low, high].map(|byte| self.operand(byte));
            let low = self.compute(Type::U16, "and.b16", &format!("{low}, 255"));
            let high = self.compute(Type::U16, "shl.b16", &format!("{high}, 8"));
            emit!(self, "or.b16 {d}, {low}, {high}");
        } else {
            emit!(
                self,
                "mov.b{} {d}, {}",
                2 * ty.bits(),
                self.registers(&[low, high])
            );
        }
    }
}
