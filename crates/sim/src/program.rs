//! A kernel in the form that warps run: flat code with jumps, over reused registers.

use std::collections::HashMap;

use warploom_ir::{
    Binary, Block, Caching, Compare, Expr, Kernel, Launch, Local, Op, Special, Statement,
    TensorMap, Type, Value,
};

use crate::compute::{Function, Slot, Step};
use crate::error::Site;
use crate::warp::coordinates;

/// One instruction. Targets are indices into [`Program::code`].
pub enum Instruction<'a> {
    /// A run of pure computations.
    Compute(Vec<Step>),
    /// An operation other than control flow. A `Get` or a `Set` is here only to be checked.
    Effect(&'a Statement),
    /// Waits for the barrier that this statement has just arrived at.
    Await(&'a Statement),
    /// Sends the lanes where a register is zero to `target`.
    JumpUnless {
        condition: u32,
        target: usize,
        statement: &'a Statement,
    },
    Jump {
        target: usize,
    },
    /// Goes back to the top of a loop that may be waiting for other threads, and lets those run now
    /// and then.
    Repeat {
        target: usize,
        statement: &'a Statement,
    },
    /// Ends the lanes: by an `Exit` statement, or at the end of the kernel.
    Exit(Option<&'a Statement>),
}

/// A launch, ready to run.
pub struct Program<'a> {
    pub launch: &'a Launch<'a>,
    pub kernel: &'a Kernel,
    pub tensor_maps: Vec<TensorMap<u64>>,
    pub code: Vec<Instruction<'a>>,
    /// How many registers a warp needs.
    pub registers: u32,
    /// The registers that hold one word in all lanes, throughout.
    pub constants: HashMap<u32, u32>,
    /// The registers that are set when a block starts.
    pub specials: HashMap<Special, u32>,
    pub locals: Vec<Slot>,
    pub vars: Vec<Slot>,
    pub block_warps: usize,
    pub shared_bytes: u32,
    /// The address of the word for a cooperative grid's barrier.
    pub grid_counter: u64,
    /// Whether a block may wait for another through global memory.
    pub polls: bool,
    pub checks: bool,
}

impl<'a> Program<'a> {
    pub fn new(launch: &'a Launch<'a>, checks: bool) -> Self {
        let kernel = launch.kernel();
        let program = Program {
            launch,
            kernel,
            tensor_maps: launch.tensor_maps().collect(),
            code: Vec::new(),
            registers: 1,
            constants: HashMap::new(),
            specials: HashMap::new(),
            locals: vec![Slot::UNUSED; kernel.locals.len()],
            vars: Vec::new(),
            block_warps: kernel.config.threads().div_ceil(32) as usize,
            shared_bytes: launch.shared_bytes(),
            grid_counter: 0,
            polls: kernel.body.iter().any(polls),
            checks,
        };
        let last_uses = LastUses::of(kernel);
        let mut compiler = Compiler {
            program,
            last_uses,
            free: Vec::new(),
            label: 0,
            loops: Vec::new(),
        };
        compiler.program.vars = kernel
            .vars
            .iter()
            .map(|&ty| compiler.allocate(ty))
            .collect();
        compiler.block(&kernel.body);
        compiler.emit(Instruction::Exit(None));
        compiler.program
    }

    /// The statement of an instruction that is an effect.
    #[inline]
    pub fn statement(&self, pc: usize) -> &'a Statement {
        match self.code[pc] {
            Instruction::Effect(statement) => statement,
            _ => unreachable!("instruction {pc} is no effect"),
        }
    }

    /// The coordinates of a cluster's block of some rank.
    pub fn block_coordinates(&self, cluster: u64, rank: usize) -> [u32; 3] {
        let first = cluster * u64::from(self.kernel.config.cluster);
        coordinates(first + rank as u64, self.launch.grid())
    }

    /// The coordinates of the block, and of the first thread, of a site in some cluster.
    pub fn locate(&self, cluster: u64, site: Site) -> ([u32; 3], [u32; 3]) {
        let thread = site.warp % self.block_warps * 32 + site.first_lane();
        (
            self.block_coordinates(cluster, site.warp / self.block_warps),
            coordinates(thread as u64, self.kernel.config.block),
        )
    }
}

/// Whether a statement reads memory in a way that can see another block's progress.
fn polls(statement: &Statement) -> bool {
    matches!(
        statement.op,
        Op::Load {
            caching: Caching::Coherent,
            ..
        } | Op::Atomic { .. }
    ) || statement.op.blocks().flatten().any(polls)
}

/// For each local, the last statement of its own block that reads it, at any depth.
struct LastUses {
    depths: Vec<usize>,
    statements: Vec<usize>,
}

impl LastUses {
    fn of(kernel: &Kernel) -> Vec<usize> {
        let mut uses = Self {
            depths: vec![0; kernel.locals.len()],
            statements: vec![0; kernel.locals.len()],
        };
        uses.walk(kernel, &kernel.body, &mut Vec::new());
        uses.statements
    }

    fn walk(&mut self, kernel: &Kernel, block: &Block, path: &mut Vec<usize>) {
        for (index, Statement { op, .. }) in block.iter().enumerate() {
            path.push(index);
            for result in op.results() {
                (self.depths[result.index()], self.statements[result.index()]) =
                    (path.len() - 1, index);
            }
            kernel.for_each_input(op, |value| {
                if let Value::Local(local) = value {
                    self.statements[local.index()] = path[self.depths[local.index()]];
                }
            });
            op.blocks().for_each(|inner| self.walk(kernel, inner, path));
            path.pop();
        }
    }
}

/// The jumps out of a loop's body, whose targets are not yet known.
#[derive(Default)]
struct Jumps {
    breaks: Vec<usize>,
    continues: Vec<usize>,
}

struct Compiler<'a> {
    program: Program<'a>,
    last_uses: Vec<usize>,
    free: Vec<u32>,
    /// The newest target of a jump. A run of computations must not reach across it.
    label: usize,
    loops: Vec<Jumps>,
}

impl<'a> Compiler<'a> {
    fn block(&mut self, block: &'a Block) {
        let mut deaths: HashMap<usize, Vec<Slot>> = HashMap::new();
        for (index, statement) in block.iter().enumerate() {
            for &result in statement.op.results() {
                self.program.locals[result.index()] = match self.program.kernel.expr(result) {
                    Some(Expr::Special(special)) => Slot {
                        low: pin(
                            &mut self.program.specials,
                            special,
                            &mut self.program.registers,
                        ),
                        ..Slot::UNUSED
                    },
                    _ => {
                        let slot = self.allocate(result.ty());
                        deaths
                            .entry(self.last_uses[result.index()])
                            .or_default()
                            .push(slot);
                        slot
                    }
                };
            }
            self.statement(statement);
            deaths
                .remove(&index)
                .into_iter()
                .flatten()
                .for_each(|slot| self.release(slot));
        }
    }

    fn statement(&mut self, statement: &'a Statement) {
        if self.program.checks && matches!(statement.op, Op::Get { .. } | Op::Set { .. }) {
            self.emit(Instruction::Effect(statement));
        }
        match statement.op {
            Op::Let(result) => self.define(result),
            Op::Get { result, var } => {
                self.step(
                    Function::Copy,
                    self.program.locals[result.index()],
                    &[self.program.vars[var.index()]],
                );
            }
            Op::Set { var, value } => {
                let value = self.slot(value);
                self.step(Function::Assign, self.program.vars[var.index()], &[value]);
            }
            Op::If {
                condition,
                ref then,
                ref otherwise,
            } => {
                let condition = self.slot(condition).low;
                let mut skip = self.emit(Instruction::JumpUnless {
                    condition,
                    target: 0,
                    statement,
                });
                self.block(then);
                if !otherwise.is_empty() {
                    let over = self.emit(Instruction::Jump { target: 0 });
                    self.land([skip]);
                    self.block(otherwise);
                    skip = over;
                }
                self.land([skip]);
            }
            Op::For {
                index,
                start,
                end,
                step,
                ref body,
            } => {
                let [index, start, end, step] =
                    [index.into(), start, end, step].map(|value| self.slot(value));
                let unsigned = if index.is_wide() {
                    Type::U64
                } else {
                    Type::U32
                };
                let (more, left) = (self.allocate(Type::Bool), self.allocate(unsigned));
                self.step(Function::Copy, index, &[start]);
                self.step(Function::Compare(Compare::Lt), more, &[index, end]);
                let top = self.land([]);
                let leave = self.emit(Instruction::JumpUnless {
                    condition: more.low,
                    target: 0,
                    statement,
                });
                let breaks = self.loop_body(body);
                // Comparing the step with what is left is right even where the next index would
                // wrap.
                self.step(Function::Binary(Binary::Sub), left, &[end, index]);
                self.step(
                    Function::Compare(Compare::Lt),
                    more,
                    &[
                        Slot {
                            ty: unsigned,
                            ..step
                        },
                        left,
                    ],
                );
                self.step(Function::Binary(Binary::Add), index, &[index, step]);
                self.emit(match polls(statement) {
                    true => Instruction::Repeat {
                        target: top,
                        statement,
                    },
                    false => Instruction::Jump { target: top },
                });
                self.land(breaks.into_iter().chain([leave]));
                self.release(more);
                self.release(left);
            }
            Op::Loop { ref body } => {
                let top = self.land([]);
                let breaks = self.loop_body(body);
                self.emit(Instruction::Repeat {
                    target: top,
                    statement,
                });
                self.land(breaks);
            }
            Op::Break | Op::Continue => {
                let jump = self.emit(Instruction::Jump { target: 0 });
                let jumps = self
                    .loops
                    .last_mut()
                    .expect("a verified kernel breaks only in loops");
                if statement.op == Op::Break {
                    &mut jumps.breaks
                } else {
                    &mut jumps.continues
                }
                .push(jump);
            }
            Op::Exit => _ = self.emit(Instruction::Exit(Some(statement))),
            Op::Barrier { wait: true, .. } | Op::ClusterBarrier { .. } => {
                self.emit(Instruction::Effect(statement));
                self.emit(Instruction::Await(statement));
            }
            _ => _ = self.emit(Instruction::Effect(statement)),
        }
    }

    /// Compiles a loop's body, and gives its breaks.
    fn loop_body(&mut self, body: &'a Block) -> Vec<usize> {
        self.loops.push(Jumps::default());
        self.block(body);
        let Jumps { breaks, continues } = self.loops.pop().unwrap_or_default();
        if !continues.is_empty() {
            self.land(continues);
        }
        breaks
    }

    fn define(&mut self, result: Local) {
        let expr = self
            .program
            .kernel
            .expr(result)
            .expect("a verified `Let` has an expression");
        let function = match expr {
            Expr::Special(_) => return,
            Expr::Argument(_) | Expr::ResidentBlocks => {
                unreachable!("a verified kernel has these only as uniforms")
            }
            Expr::Unary(op, _) => Function::Unary(op),
            Expr::Binary(op, ..) => Function::Binary(op),
            Expr::Compare(op, ..) => Function::Compare(op),
            Expr::Fma(..) => Function::Fma,
            Expr::PermuteBytes(..) => Function::PermuteBytes,
            Expr::FmaPairs(half, ..) => Function::FmaPairs(half),
            Expr::MaxPairs(half, ..) => Function::MaxPairs(half),
            Expr::Select(..) => Function::Select,
            Expr::Cast(_) => Function::Cast,
            Expr::Bitcast(_) => Function::Copy,
            Expr::Pack(..) => Function::Pack,
            Expr::Extract(_, half) => Function::Extract(half),
        };
        let mut operands = smallvec::SmallVec::<[Slot; 3]>::new();
        expr.for_each_operand(|value| operands.push(self.slot(value)));
        self.step(function, self.program.locals[result.index()], &operands);
    }

    fn slot(&mut self, value: Value) -> Slot {
        if let Value::Local(local) = value {
            return self.program.locals[local.index()];
        }
        let (
            bits,
            Program {
                constants,
                registers,
                ..
            },
        ) = (self.program.launch.bits(value), &mut self.program);
        let low = pin(constants, bits as u32, registers);
        let high = if value.ty().bits() == 64 {
            pin(constants, (bits >> 32) as u32, registers)
        } else {
            0
        };
        Slot {
            ty: value.ty(),
            low,
            high,
        }
    }

    fn allocate(&mut self, ty: Type) -> Slot {
        let mut register = || {
            self.free
                .pop()
                .unwrap_or_else(|| fresh(&mut self.program.registers))
        };
        Slot {
            ty,
            low: register(),
            high: if ty.bits() == 64 { register() } else { 0 },
        }
    }

    fn release(&mut self, slot: Slot) {
        self.free.extend(
            [slot.low, slot.high]
                .into_iter()
                .filter(|&register| register != 0),
        );
    }

    fn step(&mut self, function: Function, result: Slot, operands: &[Slot]) {
        let operands =
            std::array::from_fn(|index| operands.get(index).copied().unwrap_or(Slot::UNUSED));
        let step = Step {
            function,
            result,
            operands,
        };
        match self.program.code[self.label..].last_mut() {
            Some(Instruction::Compute(steps)) => steps.push(step),
            _ => self.program.code.push(Instruction::Compute(vec![step])),
        }
    }

    fn emit(&mut self, instruction: Instruction<'a>) -> usize {
        self.program.code.push(instruction);
        self.program.code.len() - 1
    }

    /// Makes the next instruction the target of `jumps`, and gives its index.
    fn land(&mut self, jumps: impl IntoIterator<Item = usize>) -> usize {
        self.label = self.program.code.len();
        for jump in jumps {
            if let Instruction::Jump { target } | Instruction::JumpUnless { target, .. } =
                &mut self.program.code[jump]
            {
                *target = self.label;
            }
        }
        self.label
    }
}

fn fresh(registers: &mut u32) -> u32 {
    *registers += 1;
    *registers - 1
}

/// The register that is kept for `key` alone.
fn pin<K: Eq + std::hash::Hash>(pinned: &mut HashMap<K, u32>, key: K, registers: &mut u32) -> u32 {
    *pinned.entry(key).or_insert_with(|| fresh(registers))
}
