//! A kernel's uniforms as a flat program. A launch computes hundreds, and nearly all are unsigned.

use crate::{Binary, Compare, Constant, Expr, Kernel, Unary, Value, eval};

/// What the host computes for one kernel at each launch.
#[derive(Clone, Debug)]
pub struct HostProgram {
    /// One for each uniform.
    steps: Vec<Step>,
    /// A zero for each uniform, and then the constants.
    registers: Vec<u64>,
}

#[derive(Clone, Copy, Debug)]
struct Step {
    code: Code,
    operands: [u32; 3],
    /// The bits of the result's type.
    mask: u64,
}

#[derive(Clone, Copy, Debug)]
enum Code {
    Argument,
    ResidentBlocks,
    Move,
    Not,
    Add,
    Sub,
    Mul,
    Div,
    Rem,
    Min,
    Max,
    Shl,
    Shr,
    And,
    Or,
    Eq,
    Ne,
    Lt,
    Le,
    Select,
    /// Whatever [`eval`] makes of it.
    Other,
}

impl Code {
    fn of(expr: Expr) -> Self {
        let mut is_unsigned = true;
        expr.for_each_operand(|operand| is_unsigned &= !operand.ty().is_float() && !operand.ty().is_signed());
        match expr {
            Expr::Argument(_) => Self::Argument,
            Expr::ResidentBlocks => Self::ResidentBlocks,
            Expr::Select(..) => Self::Select,
            _ if !is_unsigned => Self::Other,
            Expr::Cast(_) => Self::Move,
            Expr::Unary(Unary::Not, _) => Self::Not,
            Expr::Binary(Binary::Add, ..) => Self::Add,
            Expr::Binary(Binary::Sub, ..) => Self::Sub,
            Expr::Binary(Binary::Mul, ..) => Self::Mul,
            Expr::Binary(Binary::Div, ..) => Self::Div,
            Expr::Binary(Binary::Rem, ..) => Self::Rem,
            Expr::Binary(Binary::Min, ..) => Self::Min,
            Expr::Binary(Binary::Max, ..) => Self::Max,
            Expr::Binary(Binary::Shl, ..) => Self::Shl,
            Expr::Binary(Binary::Shr, ..) => Self::Shr,
            Expr::Binary(Binary::And, ..) => Self::And,
            Expr::Binary(Binary::Or, ..) => Self::Or,
            Expr::Compare(Compare::Eq, ..) => Self::Eq,
            Expr::Compare(Compare::Ne, ..) => Self::Ne,
            Expr::Compare(Compare::Lt, ..) => Self::Lt,
            Expr::Compare(Compare::Le, ..) => Self::Le,
            _ => Self::Other,
        }
    }
}

impl HostProgram {
    /// That of a verified kernel.
    pub fn new(kernel: &Kernel) -> Self {
        let (mut steps, mut registers) = (Vec::new(), vec![0; kernel.uniforms.len()]);
        for uniform in &kernel.uniforms {
            let (mut operands, mut count) = ([0; 3], 0);
            let code = match uniform.expr {
                Some(Expr::Cast(_)) if uniform.ty.is_float() => Code::Other,
                expr => expr.map_or(Code::Other, Code::of),
            };
            if let Some(Expr::Argument(index)) = uniform.expr {
                operands[0] = index;
            }
            uniform.expr.into_iter().for_each(|expr| {
                expr.for_each_operand(|operand| {
                    let place = if let Value::Uniform(earlier) = operand { earlier.index() } else { registers.len() };
                    registers.extend(operand.bits());
                    (operands[count], count) = (place as u32, count + 1);
                });
            });
            steps.push(Step { code, operands, mask: uniform.ty.mask() });
        }
        Self { steps, registers }
    }

    /// The bits of each of its kernel's uniforms, and then some more numbers.
    pub(crate) fn run(&self, kernel: &Kernel, arguments: &[u64], resident_blocks: u32) -> Vec<u64> {
        let mut registers = self.registers.clone();
        for (index, &Step { code, operands, mask }) in self.steps.iter().enumerate() {
            let read = |operand: usize| registers[operands[operand] as usize];
            let bits = match code {
                Code::Argument => arguments[operands[0] as usize],
                Code::ResidentBlocks => resident_blocks.into(),
                Code::Move => read(0),
                Code::Not => !read(0),
                Code::Add => read(0).wrapping_add(read(1)),
                Code::Sub => read(0).wrapping_sub(read(1)),
                Code::Mul => read(0).wrapping_mul(read(1)),
                Code::Div => read(0).checked_div(read(1)).unwrap_or(0),
                Code::Rem => read(0).checked_rem(read(1)).unwrap_or(read(0)),
                Code::Min => read(0).min(read(1)),
                Code::Max => read(0).max(read(1)),
                Code::Shl => read(0).unbounded_shl(read(1).min(64) as u32),
                Code::Shr => read(0).unbounded_shr(read(1).min(64) as u32),
                Code::And => read(0) & read(1),
                Code::Or => read(0) | read(1),
                Code::Eq => (read(0) == read(1)).into(),
                Code::Ne => (read(0) != read(1)).into(),
                Code::Lt => (read(0) < read(1)).into(),
                Code::Le => (read(0) <= read(1)).into(),
                Code::Select => read(if read(0) == 0 { 2 } else { 1 }),
                Code::Other => {
                    let constant = |value: Value| match value {
                        Value::Uniform(earlier) => Constant::new(earlier.ty(), registers[earlier.index()]),
                        _ => Constant::new(value.ty(), value.bits().unwrap_or(0)),
                    };
                    let uniform = &kernel.uniforms[index];
                    uniform.expr.and_then(|expr| eval::expr(expr, uniform.ty, constant)).map_or(0, Constant::bits)
                }
            };
            registers[index] = bits & mask;
        }
        registers
    }
}
