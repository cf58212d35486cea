//! A whole kernel.

use std::collections::BTreeMap;

use crate::{
    Expr, Facts, Local, Message, Op, SharedArray, Swizzle, Target, Tensor, Type, Uniform, Value,
    Var,
};

/// The Rust line that something came from.
pub type Location = &'static std::panic::Location<'static>;

/// An operation and its Rust line.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Statement {
    /// The operation.
    pub op: Op,
    /// Its line.
    pub location: Location,
}

impl Statement {
    /// Whether its operation, or one inside it, is one that `wanted` picks.
    pub fn contains(&self, wanted: &dyn Fn(&Op) -> bool) -> bool {
        let mut inner = self.op.blocks().flatten();
        wanted(&self.op) || inner.any(|statement| statement.contains(wanted))
    }
}

/// Statements that run in order.
pub type Block = Vec<Statement>;

/// One scalar that the caller gives at each launch. A tensor is several: its address, extents and
/// strides.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Argument {
    /// A name for people.
    pub name: String,
    /// Its type.
    pub ty: Type,
}

/// What is known of a uniform or a local.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Definition {
    /// Its type.
    pub ty: Type,
    /// Its expression. Only the result of an operation other than `Let` has none.
    pub expr: Option<Expr>,
    /// What holds of it in every run.
    pub facts: Facts,
}

/// A condition on the arguments, without which a launch is refused.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Requirement {
    /// A `bool` known on the host.
    pub condition: Value,
    /// The refusal, whose values the host knows.
    pub message: Message,
    /// The line that asks for it.
    pub location: Location,
}

/// A strided tensor that TMA copies boxes of. Axes go innermost first, and that one is contiguous.
///
/// In a kernel its numbers are `u64` values known on the host, and in a launch plain `u64`s.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorMap<N = Value> {
    /// The element type.
    pub element: Type,
    /// The global address of the first element: a multiple of 16.
    pub address: N,
    /// The axes: one to five.
    pub rank: usize,
    /// The extent of each axis, 1 to 2³², and 1 past the rank.
    pub extents: [N; 5],
    /// The stride in bytes of each axis but the innermost: a multiple of 16, below 2⁴⁰, and 0 past
    /// the rank.
    pub strides: [N; 4],
    /// The extents of a box, known to be 1 to 256, and 1 past the rank. Only the second need not be
    /// a constant. The box lies densely in shared memory, and is then swizzled.
    pub box_extents: [N; 5],
    /// The swizzle. If there is one, the box's innermost side is exactly as wide.
    pub swizzle: Swizzle,
    /// If set, a box is a column of pixels, and `box_extents` gives its channels and its pixels.
    pub im2col: Option<Im2col>,
}

/// How TMA walks a tensor of channels, one to three spatial axes, and images. Each array has the
/// spatial axes, width first.
///
/// A box starts at a pixel within the corners, and takes a step along the width for each next one.
/// Past the upper corner it starts again at the lower one, a step further along the next axis. The
/// copy's offsets are then added to each pixel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Im2col {
    /// The first coordinate of the walk.
    pub lower: [i32; 3],
    /// The last coordinate that the walk may reach, from that of the tensor's last element.
    pub upper: [i32; 3],
    /// The length of a step: 1 to 8.
    pub steps: [u32; 3],
}

impl Im2col {
    /// The bits that the hardware has for a corner, which is signed, or an offset, given the number
    /// of spatial axes.
    pub const fn bits(axes: usize) -> u32 {
        match axes {
            1 => 16,
            2 => 8,
            _ => 5,
        }
    }

    /// Whether the hardware can walk so many spatial axes in this way.
    pub fn is_possible(&self, axes: usize) -> bool {
        let limit = 1 << (Self::bits(axes) - 1);
        (1..=3).contains(&axes)
            && self
                .lower
                .iter()
                .chain(&self.upper)
                .all(|corner| (-limit..limit).contains(corner))
            && self.steps.iter().all(|step| (1..=8).contains(step))
    }
}

impl<N: Copy> TensorMap<N> {
    /// The same map with other numbers.
    pub fn map<M>(&self, mut f: impl FnMut(N) -> M) -> TensorMap<M> {
        let Self {
            element,
            address,
            rank,
            extents,
            strides,
            box_extents,
            swizzle,
            im2col,
        } = *self;
        let (address, extents, strides) = (f(address), extents.map(&mut f), strides.map(&mut f));
        TensorMap {
            element,
            address,
            rank,
            extents,
            strides,
            box_extents: box_extents.map(f),
            swizzle,
            im2col,
        }
    }
}

/// The resources of a kernel, which are the same at every launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    /// The threads of a block, along each axis.
    pub block: [u32; 3],
    /// The blocks of a cluster.
    pub cluster: u32,
    /// The shared memory of a block, less any whose size the launch decides.
    pub shared_bytes: u32,
    /// How many blocks must fit on a multiprocessor, which limits each thread's registers.
    pub blocks_per_sm: Option<u32>,
    /// Whether all blocks must be resident together, so that they may wait for one another.
    pub cooperative: bool,
    /// Whether the simplifier moves what is invariant out of innermost loops, at the cost of registers.
    pub hoists: bool,
}

impl Config {
    /// The threads of a block.
    pub fn threads(&self) -> u32 {
        self.block.into_iter().fold(1, u32::saturating_mul)
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            block: [256, 1, 1],
            cluster: 1,
            shared_bytes: 0,
            blocks_per_sm: None,
            cooperative: false,
            hoists: false,
        }
    }
}

/// A kernel for one target. Equal kernels behave alike, so this is the key of the kernel cache.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// A name for people: any text.
    pub name: String,
    /// The line that defines it.
    pub location: Location,
    /// What it may use.
    pub target: Target,
    /// Its resources.
    pub config: Config,
    /// What the caller gives.
    pub arguments: Vec<Argument>,
    /// The values that the host computes, each from those before it.
    pub uniforms: Vec<Definition>,
    /// What must hold of the arguments.
    pub requirements: Vec<Requirement>,
    /// The blocks along each axis: `u32`s known on the host.
    pub grid: [Value; 3],
    /// The shared memory that a block has past its [`Config`]'s: a `u32` known on the host. A
    /// requirement must keep the sum within the target's limit.
    pub dynamic_shared_bytes: Value,
    /// The tensors among its arguments.
    pub tensors: Vec<Tensor>,
    /// The arrays in its shared memory, in the order of the text.
    pub shared_arrays: Vec<SharedArray>,
    /// The tensor maps that its TMA operations name by index.
    pub tensor_maps: Vec<TensorMap>,
    /// The values that the body defines.
    pub locals: Vec<Definition>,
    /// The types of its variables.
    pub vars: Vec<Type>,
    /// The program of each thread.
    pub body: Block,
}

impl Kernel {
    /// The expression that defines `value`, if one does.
    pub fn expr(&self, value: impl Into<Value>) -> Option<Expr> {
        match value.into() {
            Value::Constant(_) => None,
            Value::Uniform(uniform) => self.uniforms[uniform.index()].expr,
            Value::Local(local) => self.locals[local.index()].expr,
        }
    }

    /// What holds of `value` in every run.
    pub fn facts(&self, value: Value) -> Facts {
        match value {
            Value::Constant(constant) => Facts::exactly(constant),
            Value::Uniform(uniform) => self.uniforms[uniform.index()].facts,
            Value::Local(local) => self.locals[local.index()].facts,
        }
    }

    /// The most shared memory that any launch gives a block.
    pub fn max_shared_bytes(&self) -> u32 {
        let dynamic = self.facts(self.dynamic_shared_bytes).max as u32;
        let most = self.config.shared_bytes.saturating_add(dynamic);
        most.min(self.target.shared_bytes())
    }

    /// Splits an integer into a value and the bits of a constant that is added to it.
    pub fn split_constant(&self, value: Value) -> (Value, u64) {
        match (value, self.expr(value)) {
            (Value::Constant(constant), _) => (Value::constant(constant.ty(), 0), constant.bits()),
            (_, Some(Expr::Binary(crate::Binary::Add, rest, Value::Constant(constant)))) => {
                (rest, constant.bits())
            }
            _ => (value, 0),
        }
    }

    /// Calls `f` with each statement, in the order of the text.
    pub fn for_each_statement<'a>(&'a self, mut f: impl FnMut(&'a Statement)) {
        fn walk<'a>(block: &'a Block, f: &mut impl FnMut(&'a Statement)) {
            for statement in block {
                f(statement);
                statement.op.blocks().for_each(|inner| walk(inner, f));
            }
        }
        walk(&self.body, &mut f);
    }

    /// Whether any of its operations is one that `wanted` picks.
    pub fn contains(&self, wanted: impl Fn(&Op) -> bool) -> bool {
        self.body
            .iter()
            .any(|statement| statement.contains(&wanted))
    }

    /// Calls `f` with each value that `op` reads, those of a `Let`'s expression included.
    pub fn for_each_input(&self, op: &Op, f: impl FnMut(Value)) {
        if let Op::Let(local) = op
            && let Some(expr) = self.expr(*local)
        {
            expr.for_each_operand(f);
        } else {
            op.for_each_operand(f);
        }
    }

    /// The uniforms that the body reads, in order: the scalar parameters of the compiled kernel.
    pub fn parameters(&self) -> Vec<Uniform> {
        let mut read = BTreeMap::new();
        self.for_each_statement(|statement| {
            self.for_each_input(&statement.op, |value| {
                if let Value::Uniform(uniform) = value {
                    read.insert(uniform.index, uniform);
                }
            });
        });
        read.into_values().collect()
    }

    pub(crate) fn define_var(&mut self, ty: Type) -> Var {
        self.vars.push(ty);
        Var {
            ty,
            index: self.vars.len() as u32 - 1,
        }
    }

    pub(crate) fn define_local(&mut self, definition: Definition) -> Local {
        self.locals.push(definition);
        Local {
            ty: definition.ty,
            index: self.locals.len() as u32 - 1,
        }
    }
}
