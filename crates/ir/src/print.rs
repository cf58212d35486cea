//! The IR as text. Uniforms are `$n`, locals `%n` and variables `vn`.

use std::fmt::{self, Debug, Display, Formatter};

use crate::{Address, Atomic, Block, Expr, Kernel, Op, Value, Var, WgmmaA};

impl Display for Value {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Constant(constant) => Display::fmt(constant, f),
            Self::Uniform(uniform) => write!(f, "${}", uniform.index()),
            Self::Local(local) => write!(f, "%{}", local.index()),
        }
    }
}

impl Display for Var {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "v{}", self.index())
    }
}

impl Display for Address {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Global(at) => write!(f, "global[{at}]"),
            Self::Shared(offset) => write!(f, "shared[{offset}]"),
            Self::Cluster { offset, rank } => write!(f, "shared[{offset}] of rank {rank}"),
        }
    }
}

impl Display for Expr {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Argument(index) => write!(f, "argument {index}"),
            Self::ResidentBlocks => f.write_str("resident_blocks"),
            Self::Special(special) => f.write_str(&word(special)),
            Self::Unary(op, a) => write!(f, "{} {a}", word(op)),
            Self::Binary(op, a, b) => write!(f, "{} {a}, {b}", word(op)),
            Self::Compare(op, a, b) => write!(f, "{} {a}, {b}", word(op)),
            Self::PermuteBytes(a, b, c) => write!(f, "permute_bytes {a}, {b}, {c}"),
            Self::FmaPairs(half, a, b, c) => write!(f, "fma_pairs.{half} {a}, {b}, {c}"),
            Self::MaxPairs(half, a, b) => write!(f, "max_pairs.{half} {a}, {b}"),
            Self::Fma(a, b, c) => write!(f, "fma {a}, {b}, {c}"),
            Self::Select(condition, a, b) => write!(f, "select {condition}, {a}, {b}"),
            Self::Cast(a) => write!(f, "cast {a}"),
            Self::Bitcast(a) => write!(f, "bitcast {a}"),
            Self::Pack(low, high) => write!(f, "pack {low}, {high}"),
            Self::Extract(a, half) => write!(f, "extract {a}, {half}"),
        }
    }
}

/// A variant, in snake case.
fn word(variant: &impl Debug) -> String {
    let mut word = String::new();
    for letter in format!("{variant:?}").chars() {
        if letter.is_uppercase() && word.ends_with(char::is_alphanumeric) {
            word.push('_');
        }
        word.push(letter.to_ascii_lowercase());
    }
    word
}

fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    items
        .into_iter()
        .map(|item| item.to_string())
        .collect::<Vec<_>>()
        .join(", ")
}

/// Variables, as a range where they are consecutive.
fn vars(vars: &[Var]) -> String {
    match vars {
        [first, .., last]
            if vars
                .windows(2)
                .all(|pair| pair[0].index() + 1 == pair[1].index()) =>
        {
            format!("{first}..={last}")
        }
        _ => list(vars),
    }
}

fn optional(label: &str, value: Option<impl Display>) -> String {
    value.map_or(String::new(), |value| format!(" {label} {value}"))
}

fn guard(when: &Value) -> String {
    optional("if", (*when != Value::TRUE).then_some(when))
}

fn among(members: &Value) -> String {
    optional("among", (*members != Value::ALL_LANES).then_some(members))
}

fn flag(label: &str, set: bool) -> String {
    if set {
        format!(" {label}")
    } else {
        String::new()
    }
}

impl Display for crate::MatrixDescriptor {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self {
            start,
            leading,
            stride,
            swizzle,
            transposed,
        } = self;
        write!(
            f,
            "shared[{start}]({leading}, {stride}, {}{})",
            word(swizzle),
            flag("transposed", *transposed)
        )
    }
}

impl Kernel {
    /// One operation as text, without its results and blocks.
    pub fn display(&self, op: &Op) -> String {
        match op {
            Op::Let(local) => self
                .expr(*local)
                .map_or("undefined".into(), |expr| expr.to_string()),
            Op::Get { var, .. } => var.to_string(),
            Op::Set { var, value } => format!("{var} = {value}"),
            Op::If { condition, .. } => format!("if {condition}"),
            Op::For {
                start, end, step, ..
            } => format!("for {start}..{end} by {step}"),
            Op::Loop { .. } => "loop".into(),
            Op::Load {
                address,
                when,
                caching,
                ..
            } => format!("load.{} {address}{}", word(caching), guard(when)),
            Op::Store {
                address,
                values,
                when,
                caching,
            } => {
                format!(
                    "store.{} {address}, {}{}",
                    word(caching),
                    list(values),
                    guard(when)
                )
            }
            Op::Atomic {
                op: Atomic::CompareExchange(expected),
                address,
                value,
                when,
                ..
            } => {
                format!(
                    "atomic.compare_exchange {address}, {expected}, {value}{}",
                    guard(when)
                )
            }
            Op::Atomic {
                op,
                address,
                value,
                when,
                ..
            } => {
                format!("atomic.{} {address}, {value}{}", word(op), guard(when))
            }
            Op::Prefetch { address, when } => format!("prefetch global[{address}]{}", guard(when)),
            Op::Sample {
                texture,
                geometry,
                coordinates,
                level,
                ..
            } => {
                format!(
                    "sample.{} {texture}[{}]{}",
                    word(geometry),
                    list(coordinates),
                    optional("at level", *level)
                )
            }
            Op::SurfaceLoad {
                surface,
                geometry,
                coordinates,
                when,
                ..
            } => {
                format!(
                    "surface_load.{} {surface}[{}]{}",
                    word(geometry),
                    list(coordinates),
                    guard(when)
                )
            }
            Op::SurfaceStore {
                surface,
                geometry,
                coordinates,
                values,
                when,
            } => {
                format!(
                    "surface_store.{} {surface}[{}], {}{}",
                    word(geometry),
                    list(coordinates),
                    list(values),
                    guard(when)
                )
            }
            Op::Shuffle {
                mode,
                value,
                lane,
                width,
                members,
                ..
            } => {
                let groups = optional("in groups of", (*width != 32).then_some(width));
                format!(
                    "shuffle.{} {value}, {lane}{groups}{}",
                    word(mode),
                    among(members)
                )
            }
            Op::Vote {
                mode,
                value,
                members,
                ..
            } => format!("vote.{} {value}{}", word(mode), among(members)),
            Op::Clock { clock, .. } => format!("clock.{}", word(clock)),
            Op::Elect { .. } => "elect".into(),
            Op::GridCounter { .. } => "grid_counter".into(),
            Op::ReleaseShared { array } => format!("release_shared array{array}"),
            Op::Barrier { id, threads, wait } => {
                format!(
                    "barrier {id}{}{}",
                    optional("of", *threads),
                    flag("without waiting", !wait)
                )
            }
            Op::CopyAsync {
                shared,
                global,
                bytes,
                when,
                cached,
            } => {
                format!(
                    "copy_async shared[{shared}], global[{global}], {bytes}{}{}",
                    flag("cached", *cached),
                    guard(when)
                )
            }
            Op::CopyWait { pending } => format!("copy_wait {pending}"),
            Op::LoadMatrix {
                shared, transposed, ..
            } => {
                format!(
                    "load_matrix shared[{shared}]{}",
                    flag("transposed", *transposed)
                )
            }
            Op::StoreMatrix {
                shared,
                values,
                transposed,
            } => {
                format!(
                    "store_matrix shared[{shared}], {}{}",
                    list(values),
                    flag("transposed", *transposed)
                )
            }
            Op::Mma {
                input,
                accumulators,
                a,
                b,
            } => {
                format!(
                    "mma.{input} {}, [{}], [{}]",
                    vars(accumulators),
                    list(a),
                    list(b)
                )
            }
            Op::WaveMma {
                input,
                accumulators,
                a,
                b,
            } => {
                let (sums, a, b) = (vars(accumulators), list(a), list(b));
                format!("wave_mma.{input} {sums}, [{a}], [{b}]")
            }
            Op::MbarrierInit { barrier, arrivals } => {
                format!("mbarrier_init shared[{barrier}], {arrivals}")
            }
            Op::MbarrierArrive {
                barrier,
                rank,
                bytes,
            } => {
                format!(
                    "mbarrier_arrive shared[{barrier}]{}{}",
                    optional("of rank", *rank),
                    optional("expecting", *bytes)
                )
            }
            Op::MbarrierWait { barrier, parity } => {
                format!("mbarrier_wait shared[{barrier}], {parity}")
            }
            Op::TmaLoad {
                map,
                coordinates,
                shared,
                barrier,
                multicast,
                eviction,
            } => {
                let (from, to) = (list(coordinates), optional("to ranks", *multicast));
                format!(
                    "tma_load.{} shared[{shared}], map{map}[{from}], shared[{barrier}]{to}",
                    word(eviction)
                )
            }
            Op::TmaStore {
                map,
                coordinates,
                shared,
                eviction,
                adds,
            } => {
                let verb = if *adds { "add" } else { "store" };
                format!(
                    "tma_{verb}.{} map{map}[{}], shared[{shared}]",
                    word(eviction),
                    list(coordinates)
                )
            }
            Op::TmaPrefetch { map, coordinates } => {
                format!("tma_prefetch map{map}[{}]", list(coordinates))
            }
            Op::TmaWait { pending } => format!("tma_wait {pending}"),
            Op::Wgmma {
                input,
                accumulators,
                a,
                b,
                accumulate,
            } => {
                let a = match a {
                    WgmmaA::Shared(a) => a.to_string(),
                    WgmmaA::Registers(a) => format!("[{}]", list(a)),
                };
                format!(
                    "wgmma.{input} {}, {a}, {b}, accumulate {accumulate}",
                    vars(accumulators)
                )
            }
            Op::WgmmaWait { pending } => format!("wgmma_wait {pending}"),
            Op::SetRegisters { count, increase } => {
                format!(
                    "{} registers to {count}",
                    if *increase { "raise" } else { "lower" }
                )
            }
            Op::Fault { when, message } => format!("fault {message}{}", guard(when)),
            Op::Print(message) => format!("print {message}"),
            plain => word(plain),
        }
    }

    fn print_block(&self, f: &mut Formatter<'_>, block: &Block, depth: usize) -> fmt::Result {
        let indent = "  ".repeat(depth);
        for statement in block {
            let op = &statement.op;
            f.write_str(&indent)?;
            if let Some(first) = op.results().first() {
                write!(
                    f,
                    "{}: {} = ",
                    list(op.results().iter().copied().map(Value::from)),
                    first.ty()
                )?;
            }
            f.write_str(&self.display(op))?;
            for (index, inner) in op
                .blocks()
                .enumerate()
                .filter(|(index, inner)| *index == 0 || !inner.is_empty())
            {
                f.write_str(if index == 0 { " {\n" } else { " else {\n" })?;
                self.print_block(f, inner, depth + 1)?;
                write!(f, "{indent}}}")?;
            }
            if f.alternate() {
                write!(
                    f,
                    "  // {}:{}",
                    statement.location.file(),
                    statement.location.line()
                )?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}

/// The alternate form, `{:#}`, gives each statement's Rust line.
impl Display for Kernel {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "kernel {:?} for {}\nhost {{", self.name, self.target)?;
        for (index, uniform) in self.uniforms.iter().enumerate() {
            match uniform.expr {
                Some(Expr::Argument(at))
                    if let Some(argument) = self.arguments.get(at as usize) =>
                {
                    writeln!(
                        f,
                        "  ${index}: {} = argument {:?}",
                        uniform.ty, argument.name
                    )?;
                }
                expr => writeln!(f, "  ${index}: {}{}", uniform.ty, optional("=", expr))?,
            }
        }
        for requirement in &self.requirements {
            writeln!(
                f,
                "  require {} else {}",
                requirement.condition, requirement.message
            )?;
        }
        for (index, map) in self.tensor_maps.iter().enumerate() {
            let (extents, sides) = (
                list(map.extents.iter().take(map.rank)),
                list(map.box_extents.iter().take(map.rank)),
            );
            let strides = list(map.strides.iter().take(map.rank.saturating_sub(1)));
            write!(
                f,
                "  map{index}: {} at {}, extents [{extents}], strides [{strides}]",
                map.element, map.address
            )?;
            let walk = map
                .im2col
                .map_or(String::new(), |im2col| format!(", {im2col:?}"));
            writeln!(f, ", box [{sides}], swizzle {}{walk}", word(&map.swizzle))?;
        }
        let config = self.config;
        write!(
            f,
            "  launch [{}] blocks of [{}] threads",
            list(self.grid),
            list(config.block)
        )?;
        let cluster = optional(
            "in clusters of",
            (config.cluster > 1).then_some(config.cluster),
        );
        writeln!(
            f,
            "{cluster}{}, {}{} shared bytes\n}}\nbody {{",
            flag("cooperatively", config.cooperative),
            config.shared_bytes,
            optional(
                "+",
                Some(self.dynamic_shared_bytes).filter(|bytes| bytes.bits() != Some(0))
            )
        )?;
        self.print_block(f, &self.body, 1)?;
        writeln!(f, "}}")
    }
}
