//! Every pure expression, in every type that the verifier accepts for it, on every kind of operand.

use std::collections::HashMap;
use std::fmt;
use std::sync::LazyLock;

use crate::kit::*;
use crate::reference::{self, EDGES, TYPES, decode, edges, is_nan};

/// An expression and its type. Its operands are placeholders, of which only the types count.
#[derive(Clone, Copy)]
pub struct Form {
    pub expr: Expr,
    pub ty: Type,
}

impl Form {
    pub fn operands(self) -> Vec<Type> {
        let mut types = Vec::new();
        self.expr
            .for_each_operand(|operand| types.push(operand.ty()));
        types
    }

    pub fn apply(self, operands: &[V]) -> V {
        let mut operands = operands.iter();
        expr(
            self.expr
                .map(|_| operands.next().expect("one for each operand").0),
            self.ty,
        )
    }

    fn exists(self, target: Target) -> bool {
        let mut builder = Builder::new("probe", target).without_folding();
        let expr = self.expr.map(|place| {
            let var = builder.var(place.ty());
            builder.get(var)
        });
        builder.expr(expr, self.ty);
        verify(&builder.finish()).is_ok()
    }
}

/// All expressions over operands that a target has.
pub fn forms(target: Target) -> Vec<Form> {
    use Binary::*;
    let mut forms = Vec::new();
    for ty in TYPES {
        let a = Value::constant(ty, 0);
        let alike = (Unary::ALL.into_iter().map(|op| Expr::Unary(op, a)))
            .chain(
                [Add, Sub, Mul, MulHigh, Div, Rem, Min, Max, And, Or, Xor]
                    .map(|op| Expr::Binary(op, a, a)),
            )
            .chain([Shl, Shr].map(|op| Expr::Binary(op, a, 0.into())))
            .chain([Expr::Fma(a, a, a), Expr::Select(Value::FALSE, a, a)]);
        forms.extend(alike.map(|expr| Form { expr, ty }));
        let comparisons = [Compare::Eq, Compare::Ne, Compare::Lt, Compare::Le];
        forms.extend(comparisons.map(|op| Form {
            expr: Expr::Compare(op, a, a),
            ty: Type::Bool,
        }));
        for expr in [
            Expr::Cast(a),
            Expr::Bitcast(a),
            Expr::Pack(a, a),
            Expr::Extract(a, 0),
            Expr::Extract(a, 1),
        ] {
            forms.extend(TYPES.map(|ty| Form { expr, ty }));
        }
    }
    forms.retain(|form| form.exists(target));
    forms
}

/// One thread for each pair of edge values, and the rest on random ones.
const ROWS: usize = 1024;

/// For each type, three registers' values in each thread.
static REGISTERS: LazyLock<Vec<Vec<[Constant; 3]>>> = LazyLock::new(|| {
    let mut rng = fastrand::Rng::with_seed(1);
    let rows = |ty| {
        let edges = edges(ty);
        let row = |row: usize| match row < EDGES * EDGES {
            true => [row, row / EDGES, row + row / EDGES * 5].map(|at| edges[at % EDGES]),
            false => [(); 3].map(|()| reference::random(ty, &mut rng)),
        };
        (0..ROWS).map(row).collect()
    };
    TYPES.map(rows).into()
});

#[derive(Clone)]
enum Term {
    Register(Type, usize),
    Uniform(Constant),
    Immediate(Constant),
    Apply(Form, Vec<Term>),
}

impl Term {
    fn of(form: Form, operand: impl FnMut((usize, Type)) -> Term) -> Self {
        Self::Apply(
            form,
            form.operands()
                .into_iter()
                .enumerate()
                .map(operand)
                .collect(),
        )
    }

    fn on_registers(form: Form, first: usize) -> Self {
        Self::of(form, |(place, ty)| Self::Register(ty, (first + place) % 3))
    }

    fn emit(&self, leaves: &mut HashMap<String, V>) -> V {
        match *self {
            Self::Register(ty, place) => *(leaves.entry(self.to_string())).or_insert_with(|| {
                given(ty, |row| REGISTERS[ty as usize][row as usize][place].bits())
            }),
            Self::Uniform(value) => *leaves
                .entry(self.to_string())
                .or_insert_with(|| uniform(value.ty(), value.bits())),
            Self::Immediate(value) => V(Value::Constant(value)),
            Self::Apply(form, ref operands) => form.apply(
                &operands
                    .iter()
                    .map(|operand| operand.emit(leaves))
                    .collect::<Vec<_>>(),
            ),
        }
    }

    /// Its value in a thread, unless that shows the payload of a NaN.
    fn value(&self, row: usize) -> Option<Constant> {
        match *self {
            Self::Register(ty, place) => Some(REGISTERS[ty as usize][row][place]),
            Self::Uniform(value) | Self::Immediate(value) => Some(value),
            Self::Apply(form, ref operands) => {
                let mut values = [Constant::new(Type::Bool, 0); 3];
                for (value, operand) in values.iter_mut().zip(operands) {
                    *value = operand.value(row)?;
                    if matches!((form.expr, operand), (Expr::Pack(..), Self::Apply(..)))
                        && is_nan(*value)
                    {
                        return None;
                    }
                }
                Some(reference::exact(form.expr, form.ty, values))
            }
        }
    }

    /// What is wrong with a thread's result.
    fn complaint(&self, row: usize, got: u64) -> Option<String> {
        let Self::Apply(form, operands) = self else {
            return None;
        };
        let got = Constant::new(form.ty, got);
        let expected = match form.expr {
            Expr::Unary(op, _) if op.is_approximate() => {
                let [x, got] =
                    [operands[0].value(row)?, got].map(|value| decode(Type::F32, value.bits()));
                let (truth, is_right) = reference::approximate(op, x, got);
                (!is_right).then(|| format!("{truth:e}"))?
            }
            _ => self
                .value(row)
                .filter(|&value| value != got && !(is_nan(value) && is_nan(got)))
                .map(show)?,
        };
        let operands: Vec<_> = operands
            .iter()
            .filter_map(|operand| operand.value(row))
            .map(show)
            .collect();
        Some(format!(
            "{self} of {}: got {}, expected {expected}",
            operands.join(", "),
            show(got)
        ))
    }
}

fn show(value: Constant) -> String {
    format!("{value} ({:#x})", value.bits())
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Register(ty, place) => write!(f, "{ty} register {place}"),
            Self::Uniform(value) => write!(f, "{} uniform {:#x}", value.ty(), value.bits()),
            Self::Immediate(value) => write!(f, "{} immediate {:#x}", value.ty(), value.bits()),
            Self::Apply(form, operands) => {
                let name = match form.expr {
                    Expr::Unary(op, _) => format!("{op:?}"),
                    Expr::Binary(op, ..) => format!("{op:?}"),
                    Expr::Compare(op, ..) => format!("{op:?}"),
                    Expr::Extract(_, half) => format!("Extract{half}"),
                    other => format!("{other:?}")
                        .chars()
                        .take_while(char::is_ascii_alphabetic)
                        .collect(),
                };
                write!(
                    f,
                    "{name}.{}({})",
                    form.ty,
                    operands
                        .iter()
                        .map(Self::to_string)
                        .collect::<Vec<_>>()
                        .join(", ")
                )
            }
        }
    }
}

fn check_terms(device: &Device, terms: &[Term]) -> Outcome {
    // A term takes at most one parameter of its own, and a kernel has room for about 500.
    let mut complaints = Vec::new();
    for terms in terms.chunks(400) {
        let outcome = run(device, [ROWS as u32 / 128, 128], || {
            all_registers();
            let judged = terms.to_vec();
            let results = buffer(&vec![POISON; terms.len() * ROWS], move |got| {
                let first = |(term, got): (&Term, &[u64])| {
                    (0..ROWS).find_map(|row| term.complaint(row, got[row]))
                };
                judged
                    .iter()
                    .zip(got.chunks(ROWS))
                    .filter_map(first)
                    .collect()
            });
            let (own, mut leaves) = (results + (index() * 8).cast(Type::U64), HashMap::new());
            for (column, term) in (0..).zip(terms) {
                store_slot(
                    Address::Global((own + column * 8 * ROWS as u32).0),
                    term.emit(&mut leaves),
                );
            }
        });
        complaints.extend(outcome.err().map(|error| error.to_string()));
    }
    verdict(complaints)
}

/// Checks the expressions that `wanted` picks, of which the newest target has `count`.
fn check_forms(device: &Device, count: usize, wanted: fn(Expr) -> bool) -> Outcome {
    let picked = |target| forms(target).into_iter().filter(|form| wanted(form.expr));
    assert_eq!(
        picked(Target::SM_90A).count(),
        count,
        "the verifier accepts another set of types"
    );
    let (mut terms, mut rng) = (Vec::new(), fastrand::Rng::with_seed(2));
    for form in picked(device.target()) {
        terms.push(Term::on_registers(form, 0));
        // With no register among its operands, it is the host that computes an expression.
        terms.push(Term::of(form, |(_, ty)| {
            Term::Uniform(reference::random(ty, &mut rng))
        }));
        let operands = form.operands();
        if let [ty] = operands[..] {
            terms.push(Term::of(form, |_| {
                Term::Immediate(edges(ty)[rng.usize(..EDGES)])
            }));
            continue;
        }
        for (place, &ty) in operands.iter().enumerate() {
            let (edges, random) = (edges(ty), reference::random(ty, &mut rng));
            let immediates = edges[..if ty == Type::Bool { 2 } else { 8 }]
                .iter()
                .chain([&random]);
            for leaf in immediates
                .map(|&value| Term::Immediate(value))
                .chain([edges[0], edges[2]].map(Term::Uniform))
            {
                terms.push(Term::of(form, |(at, ty)| {
                    if at == place {
                        leaf.clone()
                    } else {
                        Term::Register(ty, at)
                    }
                }));
            }
        }
    }
    check_terms(device, &terms)
}

pub fn unary(device: &Device) -> Outcome {
    check_forms(device, 42, |expr| matches!(expr, Expr::Unary(..)))
}

pub fn arithmetic(device: &Device) -> Outcome {
    use Binary::*;
    check_forms(device, 24, |expr| {
        matches!(
            expr,
            Expr::Binary(Add | Sub | Mul | MulHigh, ..) | Expr::Fma(..)
        )
    })
}

pub fn division(device: &Device) -> Outcome {
    check_forms(device, 10, |expr| {
        matches!(expr, Expr::Binary(Binary::Div | Binary::Rem, ..))
    })
}

pub fn extremes(device: &Device) -> Outcome {
    check_forms(device, 12, |expr| {
        matches!(expr, Expr::Binary(Binary::Min | Binary::Max, ..))
    })
}

pub fn logic(device: &Device) -> Outcome {
    use Binary::*;
    check_forms(device, 23, |expr| {
        matches!(expr, Expr::Binary(And | Or | Xor | Shl | Shr, ..))
    })
}

pub fn comparisons(device: &Device) -> Outcome {
    check_forms(device, 24, |expr| matches!(expr, Expr::Compare(..)))
}

pub fn selections(device: &Device) -> Outcome {
    check_forms(device, 15, |expr| matches!(expr, Expr::Select(..)))
}

pub fn casts(device: &Device) -> Outcome {
    check_forms(device, 97, |expr| matches!(expr, Expr::Cast(_)))
}

pub fn bit_moves(device: &Device) -> Outcome {
    check_forms(device, 84, |expr| {
        matches!(expr, Expr::Bitcast(_) | Expr::Pack(..) | Expr::Extract(..))
    })
}

/// Pairs of expressions that a back end may fuse, must not fuse, or may pass stray high bits
/// between.
pub fn chains(device: &Device) -> Outcome {
    let (forms, mut terms) = (forms(device.target()), Vec::new());
    for (&outer, &inner) in forms
        .iter()
        .flat_map(|outer| forms.iter().map(move |inner| (outer, inner)))
    {
        let is_chain = match (outer.expr, inner.expr) {
            (Expr::Cast(_) | Expr::Pack(..), Expr::Cast(a) | Expr::Extract(a, _)) => {
                inner.ty.bits() < a.ty().bits().min(32)
                    && inner.ty.bits() < outer.ty.bits()
                    && a.ty().bits() <= 32
            }
            (Expr::Binary(Binary::Mul, ..), Expr::Cast(a)) => {
                matches!(
                    (a.ty(), inner.ty),
                    (Type::U32 | Type::I32, Type::U64 | Type::I64)
                )
            }
            (Expr::Binary(Binary::Add | Binary::Sub, ..), Expr::Binary(Binary::Mul, ..)) => {
                inner.ty.is_float()
            }
            _ => false,
        };
        if is_chain && outer.operands()[0] == inner.ty {
            terms.push(Term::of(outer, |(place, _)| {
                Term::on_registers(inner, place)
            }));
        }
    }
    check_terms(device, &terms)
}

/// On sums that `f64` holds exactly, and on a tie that only a tiny addend breaks.
pub fn pairs(device: &Device) -> Outcome {
    run(device, [1, 256], || {
        for (half, unit, tiny) in [
            (Type::F16, 2f64.powi(-10), 2f64.powi(-24)),
            (Type::BF16, 2f64.powi(-7), 2f64.powi(-120)),
        ] {
            if half == Type::BF16 && !device.target().has(Feature::Bf16) {
                continue;
            }
            let mut rng = fastrand::Rng::with_seed(3);
            let mut draw =
                || reference::encode(half, (rng.f64() - 0.5) * 2f64.powi(rng.i32(-4..4)));
            let mut cases = Vec::from_iter((0..512).map(|_| [draw(), draw(), draw()]));
            let exact = |case: &[u64; 3]| {
                decode(half, case[0]) * decode(half, case[1]) + decode(half, case[2])
            };
            let mut expected = Vec::from_iter(
                cases
                    .iter()
                    .map(|case| reference::encode(half, exact(case))),
            );
            cases[0] = [1.0 + unit, 1.5, -tiny].map(|value| reference::encode(half, value));
            expected[0] = reference::encode(half, 1.5 + unit);
            let pair = |of: &dyn Fn(usize) -> u64, thread: u32| {
                of(2 * thread as usize) | of(2 * thread as usize + 1) << 16
            };
            let [a, b, c] = [0, 1, 2]
                .map(|operand| given(Type::U32, |thread| pair(&|at| cases[at][operand], thread)).0);
            check(
                half,
                expr(Expr::FmaPairs(half, a, b, c), Type::U32),
                |thread| pair(&|at| expected[at], thread),
            );
        }
    })
}

pub fn maxima_of_pairs(device: &Device) -> Outcome {
    // In ascending order, with a subnormal `f16`. NaN beats all.
    const VALUES: [f64; 8] = [
        f64::NEG_INFINITY,
        -1.5,
        -0.0,
        0.0,
        1.0 / 65536.0,
        2.0,
        f64::INFINITY,
        f64::NAN,
    ];
    run(device, [1, 64], || {
        for half in [Type::F16, Type::BF16] {
            let pair = |indices: [u32; 2]| {
                let [low, high] = indices.map(|index| match VALUES[index as usize] {
                    nan if nan.is_nan() => 0x7fff,
                    number => reference::encode(half, number),
                });
                high << 16 | low
            };
            let operands = |thread: u32| [[thread % 8, 7 - thread / 8], [thread / 8, thread % 8]];
            let [a, b] =
                [0, 1].map(|operand| given(Type::U32, |thread| pair(operands(thread)[operand])).0);
            check(
                half,
                expr(Expr::MaxPairs(half, a, b), Type::U32),
                |thread| {
                    let [a, b] = operands(thread);
                    pair([0, 1].map(|half| a[half].max(b[half])))
                },
            );
        }
    })
}

pub fn bytes(device: &Device) -> Outcome {
    run(device, [1, 64], || {
        let [low, high] = [0x4433_2211u32, 0x8877_6655].map(|word| given(Type::U32, |_| word).0);
        // Byte `i` is `0x11 · (i + 1)`. A nibble's top bit, and the upper half, do not count.
        let expected = |selector: u32| {
            u32::from_le_bytes(
                [0, 4, 8, 12].map(|shift| 0x11 * ((selector >> shift & 7) as u8 + 1)),
            )
        };
        let varying = |thread: u32| thread.wrapping_mul(0x9e37_79b9);
        let permuted = |selector: V| expr(Expr::PermuteBytes(low, high, selector.0), Type::U32);
        check("by a value", permuted(given(Type::U32, varying)), |t| {
            expected(varying(t))
        });
        check("by a constant", permuted(word(0x1_f4a3)), |_| {
            expected(0x1_f4a3)
        });
        let distances = Expr::Binary(Binary::AbsDiffBytes, given(Type::U32, varying).0, high);
        check("distances", expr(distances, Type::U32), |t| {
            let own = varying(t).to_le_bytes();
            u32::from_le_bytes(
                [0, 1, 2, 3].map(|byte| own[byte].abs_diff(0x55 + 0x11 * byte as u8)),
            )
        });
    })
}
