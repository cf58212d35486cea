//! Loop-invariant code motion, for the kernels that [ask for it](crate::Config::hoists).

use std::collections::HashSet;

use crate::{Binary, Block, Expr, Kernel, Local, Op, Value};

/// Moves each expression that is the same in all passes of an innermost loop to before that loop.
pub(crate) fn hoist(kernel: &mut Kernel) {
    let mut body = std::mem::take(&mut kernel.body);
    hoist_in(kernel, &mut body);
    kernel.body = body;
}

/// Gives whether the block has a loop.
fn hoist_in(kernel: &Kernel, block: &mut Block) -> bool {
    let mut has_loop = false;
    for mut statement in std::mem::take(block) {
        match &mut statement.op {
            Op::If {
                then, otherwise, ..
            } => {
                has_loop |= hoist_in(kernel, then) | hoist_in(kernel, otherwise);
            }
            Op::For { index, body, .. } => {
                if !hoist_in(kernel, body) {
                    take_invariants(kernel, body, &mut HashSet::from([*index]), block);
                }
                has_loop = true;
            }
            Op::Loop { body } => {
                hoist_in(kernel, body);
                has_loop = true;
            }
            _ => {}
        }
        block.push(statement);
    }
    has_loop
}

/// Moves to `before` the expressions of a loop's block that read nothing `varying`.
fn take_invariants(
    kernel: &Kernel,
    block: &mut Block,
    varying: &mut HashSet<Local>,
    before: &mut Block,
) {
    for mut statement in std::mem::take(block) {
        // A branch may be all that keeps a divisor from being zero.
        let mut is_invariant = matches!(statement.op, Op::Let(local)
            if !matches!(kernel.expr(local), Some(Expr::Binary(Binary::Div | Binary::Rem, ..))));
        kernel.for_each_input(&statement.op, |value| {
            is_invariant &= !matches!(value, Value::Local(local) if varying.contains(&local));
        });
        if is_invariant {
            before.push(statement);
            continue;
        }
        varying.extend(statement.op.results());
        if let Op::If {
            then, otherwise, ..
        } = &mut statement.op
        {
            take_invariants(kernel, then, varying, before);
            take_invariants(kernel, otherwise, varying, before);
        }
        block.push(statement);
    }
}
