//! The state of one lowering, and the spelling of registers and operands.

use std::fmt::Write;

use warploom_ir::{Expr, Fault, Feature, Kernel, Local, Location, Target, Type, Value, Var};

/// PTX's register classes, by width. An 8-bit value is the low half of a 16-bit register, whose
/// high half is undefined.
pub(crate) const CLASSES: [(&str, char); 4] =
    [("pred", 'p'), ("b16", 'h'), ("b32", 'r'), ("b64", 'd')];

fn class(ty: Type) -> (&'static str, char) {
    CLASSES[match ty.bits() {
        1 => 0,
        8 | 16 => 1,
        32 => 2,
        _ => 3,
    }]
}

/// The type suffix of an instruction that only moves a register's bits.
pub(crate) fn bits(ty: Type) -> &'static str {
    class(ty).0
}

/// The type suffix of an instruction that gives bits a meaning.
pub(crate) fn suffix(ty: Type) -> String {
    if ty.is_signed() {
        format!("s{}", ty.bits())
    } else {
        ty.to_string()
    }
}

pub(crate) fn local(local: Local) -> String {
    format!("%{}{}", class(local.ty()).1, local.index())
}

pub(crate) fn var(var: Var) -> String {
    format!("%v{}{}", class(var.ty()).1, var.index())
}

pub(crate) fn uniform(uniform: warploom_ir::Uniform) -> String {
    format!("%u{}{}", class(uniform.ty()).1, uniform.index())
}

pub(crate) fn braces(registers: impl IntoIterator<Item = String>) -> String {
    format!(
        "{{{}}}",
        registers.into_iter().collect::<Vec<_>>().join(", ")
    )
}

/// Where `break` and `continue` go.
pub(crate) struct LoopLabels {
    pub(crate) next: String,
    pub(crate) end: String,
}

pub(crate) struct Emitter<'a> {
    pub(crate) kernel: &'a Kernel,
    pub(crate) body: String,
    /// How many temporaries and labels there are.
    pub(crate) names: usize,
    pub(crate) loops: Vec<LoopLabels>,
    pub(crate) architecture: Target,
    pub(crate) version: (u32, u32),
    pub(crate) files: Vec<&'static str>,
    pub(crate) faults: Vec<Fault>,
    /// The format string of each print.
    pub(crate) formats: Vec<String>,
    /// Whether it may start while the kernel before it still writes, so that no memory is read-only
    /// from its start.
    pub(crate) starts_early: bool,
    pub(crate) location: Location,
    announced: Option<Location>,
}

impl<'a> Emitter<'a> {
    pub(crate) fn new(kernel: &'a Kernel) -> Self {
        Self {
            kernel,
            body: String::new(),
            names: 0,
            loops: Vec::new(),
            architecture: Target::SM_75,
            version: (6, 3),
            files: Vec::new(),
            faults: Vec::new(),
            formats: Vec::new(),
            starts_early: kernel.contains(|op| *op == warploom_ir::Op::AwaitPredecessors),
            location: kernel.location,
            announced: None,
        }
    }

    pub(crate) fn needs_version(&mut self, version: (u32, u32)) {
        self.version = self.version.max(version);
    }

    pub(crate) fn needs(&mut self, feature: Feature) {
        if !self.architecture.has(feature) {
            self.architecture = feature.first_target();
        }
        self.needs_version(crate::version_for(feature));
    }

    pub(crate) fn instruction(&mut self, instruction: &str) {
        let location = self.location;
        if self.announced.replace(location) != Some(location) {
            let file = self
                .files
                .iter()
                .position(|&file| file == location.file())
                .unwrap_or_else(|| {
                    self.files.push(location.file());
                    self.files.len() - 1
                });
            let _ = writeln!(
                self.body,
                "\t.loc {} {} {}",
                file + 1,
                location.line(),
                location.column()
            );
        }
        let _ = writeln!(self.body, "\t{instruction};");
    }

    pub(crate) fn new_label(&mut self) -> String {
        self.names += 1;
        format!("$L{}", self.names)
    }

    pub(crate) fn label(&mut self, label: &str) {
        let _ = writeln!(self.body, "{label}:");
    }

    pub(crate) fn temporary(&mut self, ty: Type) -> String {
        self.names += 1;
        format!("%t{}{}", class(ty).1, self.names)
    }

    /// A temporary that holds the result of `opcode` on `operands`.
    pub(crate) fn compute(&mut self, ty: Type, opcode: &str, operands: &str) -> String {
        let result = self.temporary(ty);
        emit!(self, "{opcode} {result}, {operands}");
        result
    }

    /// The expression of a narrow value that is computed where it is used. Most uses convert or
    /// pack it in the same instruction, and so never ask.
    pub(crate) fn deferred(&self, value: Value) -> Option<Expr> {
        let Value::Local(_) = value else { return None };
        self.kernel.expr(value).filter(|expr| match value.ty() {
            Type::F16 | Type::BF16 | Type::E4M3 | Type::E5M2 => {
                matches!(expr, Expr::Cast(_) | Expr::Extract(..))
            }
            _ => false,
        })
    }

    /// A value as a register or an immediate.
    pub(crate) fn operand(&mut self, value: Value) -> String {
        match value {
            Value::Constant(constant) => match constant.ty() {
                Type::Bool => format!("%{constant}"),
                Type::F32 => format!("0f{:08X}", constant.bits()),
                Type::F64 => format!("0d{:016X}", constant.bits()),
                _ if constant.bits() < 1 << 24 => constant.bits().to_string(),
                _ => format!("{:#x}", constant.bits()),
            },
            Value::Uniform(value) => uniform(value),
            Value::Local(_) if let Some(expr) = self.deferred(value) => {
                let result = self.temporary(value.ty());
                self.expr(&result, expr, value.ty());
                result
            }
            Value::Local(value) => local(value),
        }
    }

    /// A value as a register, for the instructions that take no immediate.
    pub(crate) fn register(&mut self, value: Value) -> String {
        let operand = self.operand(value);
        if operand.starts_with('%') {
            operand
        } else {
            self.compute(value.ty(), &format!("mov.{}", bits(value.ty())), &operand)
        }
    }

    pub(crate) fn registers(&mut self, values: &[Value]) -> String {
        braces(values.iter().map(|&value| self.register(value)))
    }

    /// The prefix of an instruction that runs only where `when` is true.
    pub(crate) fn guard(&mut self, when: Value) -> String {
        if when == Value::TRUE {
            String::new()
        } else {
            format!("@{} ", self.operand(when))
        }
    }
}
