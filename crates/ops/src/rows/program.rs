//! An operator's closure on a device: its kernels, and their launch.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Mutex, PoisonError};

use warploom_runtime::lang::MAX_EXTENT;
use warploom_runtime::{Binder, CompiledKernel, Device, Result, Stream, ensure};

use super::geometry::Geometry;
use super::outline::Outline;
use super::survey::{WATCH, Watch};
use super::{Axes, MAX_LINE, Mode, Operand, Problem, Row, RowConfig, RowSurvey, kernel};
use crate::tuning::Tuned;

/// What an operator does with one row.
pub(super) type Body = dyn Fn(&Row) + Send + Sync;

/// A row kernel for each geometry that it has met.
pub(crate) struct Program {
    pub(crate) name: &'static str,
    pub(crate) device: Device,
    mode: Mode,
    /// The first slots, which hold what is read in full, and so is loaded before anything else.
    inputs: usize,
    body: Box<Body>,
    tuned: Tuned<RowConfig>,
    kernels: Mutex<HashMap<Geometry, CompiledKernel>>,
}

impl Program {
    pub(crate) fn new(
        name: &'static str,
        device: &Device,
        mode: Mode,
        inputs: usize,
        body: impl Fn(&Row) + Send + Sync + 'static,
    ) -> Self {
        let tuned = Tuned::read(device, format!("{name} "), str::parse);
        Self { name, device: device.clone(), mode, inputs, body: Box::new(body), tuned, kernels: Mutex::default() }
    }

    /// Runs it on each element of `shape`, in the order that suits the operand in slot `lead`.
    pub(crate) fn map(&self, stream: &Stream, shape: &[usize], lead: usize, slots: &[Option<Operand>]) -> Result<()> {
        self.launch(stream, Problem::new(self.name, shape, None, lead, slots)?, 1)
    }

    /// Runs it on each line of `shape`, in the order that suits the first operand.
    pub(crate) fn rows(&self, stream: &Stream, shape: &[usize], line: Axes, slots: &[Option<Operand>]) -> Result<()> {
        self.launch(stream, Problem::new(self.name, shape, Some(line), 0, slots)?, 1)
    }

    /// Runs it on each of so many parts of each line.
    pub(crate) fn launch(&self, stream: &Stream, mut problem: Problem, parts: usize) -> Result<()> {
        if problem.rows() == 0 || problem.width() == 0 && self.mode == Mode::Pointwise {
            return Ok(());
        }
        if let Some(halves) = problem.halves(self.mode) {
            return halves.into_iter().try_for_each(|half| self.launch(stream, half, parts));
        }
        ensure!(
            problem.width() <= MAX_LINE,
            self.name,
            "it works along {} elements, and the limit is {MAX_LINE}",
            problem.width()
        );
        for Operand { free: [extent, _], .. } in problem.slots.iter().flatten() {
            ensure!(
                *extent <= MAX_EXTENT as usize,
                self.name,
                "it indexes an axis of {extent}, and the limit is {MAX_EXTENT}"
            );
        }
        let outline = Outline::new(&mut problem, self.mode, self.inputs, parts, self.device.target());
        let geometry = outline.geometry(self.config(&outline, &problem))?;
        let (parts, length) = match (self.mode, geometry.span() as usize) {
            (Mode::Pointwise, span) => (problem.width().div_ceil(span), span),
            _ => (parts, problem.part_length(parts)),
        };
        let mut binder = Binder::default();
        kernel::bind(&problem, [parts, length], &mut binder);
        let kernel = self.kernel(geometry)?;
        // SAFETY: the kernel touches only the elements of the operands, which lie in the memory that the binder holds,
        // and all its threads await its predecessors first.
        unsafe { kernel.launch(stream, &binder) }
    }

    /// The configuration that the tuner is trying, or else the tuned one, or else the default.
    fn config(&self, outline: &Outline, problem: &Problem) -> RowConfig {
        let name = || outline.name(problem.rows());
        let entry = self.tuned.get(name).filter(|entry| outline.geometry(entry.config).is_ok());
        let tuned = entry.and_then(|entry| entry.compiled(|config| self.kernel(outline.geometry(config)?)));
        let config = tuned.unwrap_or_else(|| outline.default());
        let types = || problem.slots.iter().flatten().map(|operand| operand.ty).collect();
        let (problem, elements) = (|| self.tuned.name(name()), problem.rows().saturating_mul(problem.width()));
        WATCH.with_borrow_mut(|watch| match watch {
            Some(Watch::Force(forced, config)) if *forced == problem() => *config,
            Some(Watch::Survey(largest)) if largest.as_ref().is_none_or(|largest| largest.elements < elements) => {
                largest
                    .insert(RowSurvey {
                        problem: problem(),
                        config,
                        candidates: outline.candidates(),
                        elements,
                        types: types(),
                    })
                    .config
            }
            _ => config,
        })
    }

    fn kernel(&self, geometry: Geometry) -> Result<CompiledKernel> {
        let kernels = || self.kernels.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(kernel) = kernels().get(&geometry) {
            return Ok(kernel.clone());
        }
        let traced = kernel::trace(self.name, self.device.target(), &geometry, self.inputs, &self.body)?;
        let kernel = self.device.compile_ir(traced)?;
        Ok(kernels().entry(geometry).or_insert(kernel).clone())
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.name, self.device)
    }
}
