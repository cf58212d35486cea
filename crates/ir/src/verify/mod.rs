//! The verifier: types, scopes, limits, and the instructions of the target.

mod host;
mod operands;
mod types;

pub(crate) use types::is_well_typed;

use crate::{Block, Error, Expr, Facts, Feature, Kernel, Local, Location, Op, Type, Value};

/// CUDA passes at most 4 KiB of parameters on every target. A few bytes are left for the back end's
/// own.
const MAX_PARAMETER_BYTES: usize = 3968;

/// Checks that a kernel is well formed, and that its target can run it. The back ends rely on both.
pub fn verify(kernel: &Kernel) -> Result<(), Error> {
    verify_form(kernel)?;
    let bytes = 8 * kernel.parameters().len() + 128 * kernel.tensor_maps.len();
    if bytes > MAX_PARAMETER_BYTES {
        let message = format!(
            "its parameters take {bytes} bytes, and the limit is {MAX_PARAMETER_BYTES}: each value that the host computes \
             from the arguments is one, so a long unrolled loop may need to be a device loop"
        );
        return Err(kernel.error(kernel.location, message));
    }
    Ok(())
}

/// A kernel as it was built, made ready for a back end: verified, [simplified](crate::simplify),
/// and verified again.
pub fn finalize(kernel: &Kernel) -> Result<Kernel, Error> {
    verify_form(kernel)?;
    let kernel = crate::simplify(kernel);
    verify(&kernel).map(|()| kernel)
}

/// All but the limit on parameters, which the simplifier reduces.
fn verify_form(kernel: &Kernel) -> Result<(), Error> {
    let mut verifier = Verifier {
        kernel,
        visible: vec![false; kernel.locals.len()],
        loops: 0,
    };
    verifier
        .config()
        .and_then(|()| verifier.host())
        .map_err(|message| kernel.error(kernel.location, message))?;
    for requirement in &kernel.requirements {
        let is_sound = requirement.condition.ty() == Type::Bool
            && requirement
                .message
                .values()
                .chain([requirement.condition])
                .all(|value| verifier.is_on_host(value));
        if !is_sound {
            return Err(kernel.error(
                requirement.location,
                "a requirement may depend on the arguments only",
            ));
        }
    }
    verifier.block(&kernel.body)
}

type Checked = Result<(), String>;

fn check(holds: bool, message: impl FnOnce() -> String) -> Checked {
    if holds { Ok(()) } else { Err(message()) }
}

struct Verifier<'a> {
    kernel: &'a Kernel,
    visible: Vec<bool>,
    loops: usize,
}

impl Verifier<'_> {
    fn feature(&self, feature: Option<Feature>) -> Checked {
        self.kernel
            .target
            .require(feature.as_slice())
            .map_err(|missing| missing.to_string())
    }

    fn is_on_host(&self, value: Value) -> bool {
        value.is_on_host() && self.is_visible(value)
    }

    fn is_visible(&self, value: Value) -> bool {
        match value {
            Value::Constant(_) => true,
            Value::Uniform(uniform) => self
                .kernel
                .uniforms
                .get(uniform.index())
                .is_some_and(|known| known.ty == uniform.ty()),
            Value::Local(local) => {
                self.visible.get(local.index()) == Some(&true)
                    && self.kernel.locals[local.index()].ty == local.ty()
            }
        }
    }

    fn block(&mut self, block: &Block) -> Result<(), Error> {
        for statement in block {
            self.statement(&statement.op, statement.location)?;
        }
        for result in block.iter().flat_map(|statement| statement.op.results()) {
            self.visible[result.index()] = false;
        }
        Ok(())
    }

    fn statement(&mut self, op: &Op, location: Location) -> Result<(), Error> {
        self.operation(op)
            .map_err(|message| self.kernel.error(location, message))?;
        op.results()
            .iter()
            .for_each(|result| self.visible[result.index()] = true);
        let is_loop = usize::from(matches!(op, Op::For { .. } | Op::Loop { .. }));
        self.loops += is_loop;
        op.blocks().try_for_each(|block| self.block(block))?;
        self.loops -= is_loop;
        if let Op::For { index, .. } = op {
            self.visible[index.index()] = false;
        }
        Ok(())
    }

    fn operation(&self, op: &Op) -> Checked {
        let kernel = self.kernel;
        let is_new = |result: &Local| {
            kernel
                .locals
                .get(result.index())
                .is_some_and(|known| known.ty == result.ty())
                && !self.visible[result.index()]
        };
        check(op.results().iter().all(is_new), || {
            "a value is defined twice, or belongs to another kernel".into()
        })?;
        let mut visible = true;
        kernel.for_each_input(op, |value| visible &= self.is_visible(value));
        check(visible, || {
            "a value is used outside the branch or loop that computed it; keep it in a `Var`".into()
        })?;
        let mut vars = op
            .vars_read()
            .iter()
            .chain(if let Op::Set { var, .. } = op {
                Some(var)
            } else {
                None
            });
        check(
            vars.all(|var| kernel.vars.get(var.index()) == Some(&var.ty())),
            || "a variable belongs to another kernel".into(),
        )?;
        check(
            self.loops > 0 || !matches!(op, Op::Break | Op::Continue),
            || "`break` or `continue` is outside a device loop".into(),
        )?;
        check(self.has_right_operands(op), || {
            format!(
                "`{}` has operands of the wrong type or number",
                kernel.display(op)
            )
        })?;
        self.feature(op.feature())?;
        match (
            op,
            op.results().first().and_then(|&result| kernel.expr(result)),
        ) {
            (Op::Let(result), Some(expr @ Expr::Special(_))) => {
                let facts = Facts::of(expr, Type::U32, &kernel.config, |value| kernel.facts(value));
                check(kernel.facts((*result).into()) == facts, || {
                    "the thread's place is read before the shape of the block or cluster is set"
                        .into()
                })
            }
            (_, Some(Expr::FmaPairs(Type::BF16, ..) | Expr::MaxPairs(..))) => {
                self.feature(Some(Feature::Bf16))
            }
            (Op::Let(result), Some(Expr::Cast(a))) => self.feature(match (a.ty(), result.ty()) {
                (Type::E4M3 | Type::E5M2, _) | (_, Type::E4M3 | Type::E5M2) => Some(Feature::Fp8),
                (_, Type::BF16) => Some(Feature::Bf16),
                _ => None,
            }),
            _ => Ok(()),
        }
    }
}
