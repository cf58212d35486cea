//! The simplifier: a kernel is built again through the folding rules, and then again with only what
//! matters.

use std::collections::HashSet;

use crate::{
    Binary, Block, Builder, Caching, Expr, Fence, Kernel, Op, SharedArray, Statement, Type, Value,
};

/// Each parameter costs the host time at every launch, and CUDA takes only a few hundred.
const MAX_PARAMETERS: usize = 64;

/// A kernel that behaves like a verified one, with its expressions folded, its constant branches
/// and dead code gone, and its divisions by constants and uniforms turned into multiplications.
pub fn simplify(kernel: &Kernel) -> Kernel {
    let folded = Rebuild::run(kernel, Pass::Fold);
    let mut live = Rebuild::run(&folded, Pass::Prune(&Liveness::of(&folded)));
    if live.parameters().len() > MAX_PARAMETERS {
        live = Rebuild::run(&live, Pass::Sink);
    }
    if live.config.hoists {
        crate::hoist::hoist(&mut live);
    }
    live
}

/// Which values, variables and statements an effect depends on.
struct Liveness<'a> {
    kernel: &'a Kernel,
    has_async_proxy: bool,
    locals: Vec<bool>,
    vars: Vec<bool>,
    statements: HashSet<*const Statement>,
}

impl<'a> Liveness<'a> {
    fn of(kernel: &'a Kernel) -> Self {
        let (locals, vars) = (
            vec![false; kernel.locals.len()],
            vec![false; kernel.vars.len()],
        );
        let mut liveness = Self {
            kernel,
            has_async_proxy: kernel.contains(|op| {
                matches!(
                    op,
                    Op::TmaLoad { .. } | Op::TmaStore { .. } | Op::Wgmma { .. }
                )
            }),
            locals,
            vars,
            statements: HashSet::new(),
        };
        // A variable carries liveness backward round a loop, so one pass is not enough.
        loop {
            let before = liveness.statements.len();
            liveness.visit(&kernel.body);
            if liveness.statements.len() == before {
                return liveness;
            }
        }
    }

    /// Marks what is live in a block, and says whether anything is.
    fn visit(&mut self, block: &Block) -> bool {
        let mut any = false;
        for statement in block.iter().rev() {
            let op = &statement.op;
            let inner = op
                .blocks()
                .fold(false, |any, inner| self.visit(inner) | any);
            let live = match op {
                Op::If { .. } | Op::For { .. } => inner,
                Op::Set { var, .. } => self.vars[var.index()],
                Op::Let(_)
                | Op::Get { .. }
                | Op::LoadMatrix { .. }
                | Op::Shuffle { .. }
                | Op::Sample { .. }
                | Op::SurfaceLoad { .. }
                | Op::Load {
                    caching: Caching::Plain | Caching::ReadOnly,
                    ..
                } => op
                    .results()
                    .iter()
                    .any(|result| self.locals[result.index()]),
                Op::Store { when, .. } | Op::Fault { when, .. } | Op::Prefetch { when, .. } => {
                    *when != Value::FALSE
                }
                Op::Fence(Fence::AsyncProxy) => self.has_async_proxy,
                _ => true,
            };
            any |= live;
            if live && self.statements.insert(statement) {
                self.kernel.for_each_input(op, |value| {
                    if let Value::Local(local) = value {
                        self.locals[local.index()] = true;
                    }
                });
                op.vars_read()
                    .iter()
                    .for_each(|var| self.vars[var.index()] = true);
            }
        }
        any
    }
}

#[derive(Clone, Copy)]
enum Pass<'a> {
    Fold,
    /// Leaves out what is dead.
    Prune(&'a Liveness<'a>),
    /// Has the threads compute the host's integer sums and products, of which an unrolled tile can
    /// have hundreds.
    Sink,
}

/// Copies a kernel into a builder.
struct Rebuild<'a> {
    old: &'a Kernel,
    pass: Pass<'a>,
    uniforms: Vec<Option<Value>>,
    locals: Vec<Value>,
}

impl<'a> Rebuild<'a> {
    fn run(old: &'a Kernel, pass: Pass<'a>) -> Kernel {
        let mut builder = Builder::located(old.name.clone(), old.target, old.location);
        if !matches!(pass, Pass::Fold) {
            builder = builder.without_folding();
        }
        let new = &mut builder;
        let (uniforms, locals) = (
            vec![None; old.uniforms.len()],
            vec![Value::FALSE; old.locals.len()],
        );
        let mut rebuild = Self {
            old,
            pass,
            uniforms,
            locals,
        };
        *new.config() = old.config;
        for argument in &old.arguments {
            new.declare(argument.clone());
        }
        for &ty in &old.vars {
            new.var(ty);
        }
        for requirement in &old.requirements {
            let condition = rebuild.value(new, requirement.condition);
            let mut message = requirement.message.clone();
            for value in message.values_mut() {
                *value = rebuild.value(new, *value);
            }
            new.at(requirement.location).require(condition, message);
        }
        let grid = old.grid.map(|blocks| rebuild.value(new, blocks));
        new.set_grid(grid);
        rebuild.block(new, &old.body);
        let bytes = rebuild.value(new, old.dynamic_shared_bytes);
        new.set_dynamic_shared_bytes(bytes);
        old.tensors.iter().for_each(|&tensor| new.tensor(tensor));
        for array in &old.shared_arrays {
            let mut copy = |value: &Value| rebuild.value(new, *value);
            let array = SharedArray {
                offset: copy(&array.offset),
                shape: array.shape.iter().map(copy).collect(),
                ..*array
            };
            new.shared_array(array);
        }
        builder.finish()
    }

    /// The new value for an old one. Uniforms are copied when first used, which leaves out the dead
    /// ones.
    fn value(&mut self, new: &mut Builder, value: Value) -> Value {
        match (value, self.old.expr(value)) {
            (Value::Local(local), _) => self.locals[local.index()],
            (Value::Uniform(uniform), Some(expr)) => {
                self.uniforms[uniform.index()].unwrap_or_else(|| {
                    let expr = expr.map(|operand| self.value(new, operand));
                    let copy = new.expr(expr, uniform.ty());
                    *self.uniforms[uniform.index()].insert(copy)
                })
            }
            _ => value,
        }
    }

    /// The new value for an old one that a thread reads.
    fn operand(&mut self, new: &mut Builder, value: Value) -> Value {
        match (self.pass, value, self.old.expr(value)) {
            (
                Pass::Sink,
                Value::Uniform(_),
                Some(expr @ Expr::Binary(Binary::Add | Binary::Mul, ..)),
            ) if value.ty().is_integer() => {
                let expr = expr.map(|operand| self.operand(new, operand));
                new.define((expr, value.ty(), false))
            }
            _ => self.value(new, value),
        }
    }

    fn expr(&mut self, new: &mut Builder, expr: Expr, ty: Type) -> Value {
        match expr.map(|operand| self.operand(new, operand)) {
            Expr::Binary(op @ (Binary::Div | Binary::Rem), a @ Value::Local(_), b)
                if ty == Type::U32
                    && b.is_on_host()
                    && b.bits().is_none_or(|bits| bits.count_ones() > 1) =>
            {
                let quotient = new.divide_by_uniform(a, b);
                if op == Binary::Div {
                    return quotient;
                }
                let multiple = new.binary(Binary::Mul, quotient, b);
                new.binary(Binary::Sub, a, multiple)
            }
            expr => new.expr(expr, ty),
        }
    }

    fn block(&mut self, new: &mut Builder, block: &Block) {
        for statement in block {
            if !matches!(self.pass, Pass::Prune(live) if !live.statements.contains(&std::ptr::from_ref(statement)))
            {
                self.statement(new, statement);
            }
        }
    }

    fn statement(&mut self, new: &mut Builder, &Statement { ref op, location }: &Statement) {
        new.at(location);
        let op = match *op {
            Op::Let(local) => {
                if let Some(expr) = self.old.expr(local) {
                    self.locals[local.index()] = self.expr(new, expr, local.ty());
                }
                return;
            }
            Op::If {
                condition,
                ref then,
                ref otherwise,
            } => {
                let condition = self.value(new, condition);
                if let Some(holds) = new.known(condition).bits() {
                    return self.block(new, if holds != 0 { then } else { otherwise });
                }
                let [then, otherwise] = [(then, true), (otherwise, false)].map(|(block, holds)| {
                    new.begin_branch(condition, holds);
                    self.block(new, block);
                    new.end()
                });
                Op::If {
                    condition,
                    then,
                    otherwise,
                }
            }
            Op::For {
                index,
                start,
                end,
                step,
                ref body,
            } => {
                let [start, end, step] = [start, end, step].map(|value| self.value(new, value));
                if new.kernel().facts(start).min >= new.kernel().facts(end).max {
                    return;
                }
                return new.for_loop(start, end, step, |new, copy| {
                    self.locals[index.index()] = copy;
                    self.block(new, body);
                });
            }
            Op::Loop { ref body } => return new.repeat(|new| self.block(new, body)),
            _ => {
                let mut op = op.clone();
                op.map_operands(|operand| self.operand(new, operand));
                for result in op.results_mut() {
                    let copy = new.result(result.ty());
                    self.locals[std::mem::replace(result, copy).index()] = copy.into();
                }
                if let Op::TmaLoad { map, .. }
                | Op::TmaStore { map, .. }
                | Op::TmaPrefetch { map, .. } = &mut op
                {
                    let copy =
                        self.old.tensor_maps[*map as usize].map(|value| self.value(new, value));
                    *map = new.tensor_map(copy);
                }
                op
            }
        };
        new.at(location).push(op);
    }
}
