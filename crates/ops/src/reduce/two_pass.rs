//! Operators that reduce each line to a summary, and then map its elements with that. One kernel does
//! both where a line stays on the chip. Any other is reduced across the device, and then read again.

use warploom_runtime::lang::ir::Type;
use warploom_runtime::{Device, Result, Stream};

use super::AnyReduction;
use super::reducer::{Reducer, outer_axes};
use crate::rows::{Axes, Item, Mode, Operand, Problem, Row, RowKernel};
use crate::{Launcher, Values, WorkspaceRef};

/// The pass that maps elements, with operands that are the same all along a line.
#[derive(Debug)]
pub(crate) struct SecondPass {
    map: RowKernel,
    /// Its slots are pairs of a source and its copy.
    copy: RowKernel,
}

impl SecondPass {
    /// The first so many slots are `inputs` that are read in full. `body` writes every element of the output.
    pub(crate) fn new(
        name: &'static str,
        device: &Device,
        inputs: usize,
        body: impl Fn(&Row) + Send + Sync + 'static,
    ) -> Self {
        let copy = |row: &Row| {
            for source in (0..).step_by(2).take_while(|&slot| row.has(slot)) {
                row.each(|item| item.copy(source, source + 1));
            }
        };
        Self {
            map: RowKernel::filling(name, device, Mode::Pointwise, inputs, body),
            copy: RowKernel::new(name, device, Mode::Pointwise, 0, copy),
        }
    }

    /// Where the lines of slot 0 lie in short pieces, as groups of channels do with the channels last,
    /// it repeats each small operand for a piece's elements. A vector can then span several lines.
    pub(crate) fn expand<'a, 'w: 'a>(
        &self,
        launcher: &mut Launcher<'_, 'w>,
        shape: &[usize],
        line: Axes,
        slots: &mut [Option<Operand<'a>>],
    ) -> Result<()> {
        let outer = outer_axes(slots, shape, line);
        if outer == line {
            return Ok(());
        }
        let expanded = outer.without(shape);
        let mut pairs = Vec::new();
        for operand in slots.iter_mut().flatten() {
            let is_small = operand.memory.is_some() && outer.count(&operand.shape) == 1;
            if is_small && operand.shape != expanded {
                let copy = Operand::in_workspace(launcher, operand.ty, &expanded)?;
                pairs.extend([std::mem::replace(operand, copy.clone()), copy].map(Some));
            }
        }
        if pairs.is_empty() {
            return Ok(());
        }
        self.copy.launch_elementwise(launcher, &expanded, 1, &pairs)
    }

    /// Runs it in the order that suits the slot `out`. No slot that has one value for each line may
    /// be an output.
    pub(crate) fn launch(
        &self,
        launcher: &mut Launcher,
        shape: &[usize],
        line: Axes,
        out: usize,
        slots: &[Option<Operand>],
    ) -> Result<()> {
        let mut slots = slots.to_vec();
        self.expand(launcher, shape, line, &mut slots)?;
        self.map.launch_elementwise(launcher, shape, out, &slots)
    }
}

/// Both forms of such an operator. The summary's slots follow the operator's own.
#[derive(Debug)]
pub(crate) struct TwoPass {
    fused: RowKernel,
    first: Reducer,
    second: SecondPass,
    summary: Vec<Type>,
}

impl TwoPass {
    /// `fused` does all the work on so many `slots`. Or else `reduction` reads its inputs, and
    /// finishes with the slots that have one value for each line, and the summary's. Then `map` writes
    /// the other outputs.
    pub(crate) fn new<S: Values>(
        fused: RowKernel,
        slots: usize,
        reduction: Box<dyn AnyReduction>,
        map: impl Fn(Item, S) + Send + Sync + 'static,
    ) -> Self {
        let (name, device, inputs) = (fused.name(), fused.device(), fused.inputs());
        let map = move |row: &Row| row.each(|item| map(item, item.get(slots)));
        Self {
            first: Reducer::new(name, device, [inputs; 2], reduction),
            second: SecondPass::new(name, device, inputs, map),
            summary: S::types(),
            fused,
        }
    }

    /// See [`Plan::run_with`](crate::Plan::run_with).
    pub(crate) fn run_with(
        &self,
        workspace: WorkspaceRef,
        stream: &Stream,
        launches: &mut dyn FnMut(&mut Launcher) -> Result<()>,
    ) -> Result<()> {
        self.fused.run_with(workspace, stream, launches)
    }

    pub(crate) fn launch(
        &self,
        launcher: &mut Launcher,
        shape: &[usize],
        line: Axes,
        slots: &[Option<Operand>],
    ) -> Result<()> {
        let problem = Problem::new(self.fused.name(), shape, Some(line), 0, slots)?;
        let is_per_line = |operand: &Operand| line.count(&operand.shape) == 1;
        let is_output = |slot: &Option<Operand>| {
            slot.as_ref()
                .is_some_and(|it| it.is_written && !is_per_line(it))
        };
        let out = slots.iter().rposition(is_output);
        // With nothing to map, only a short line gains by being held.
        let is_short = problem.width() <= if problem.lies_across_rows() { 32 } else { 8192 };
        if (out.is_some() || is_short) && self.fused.keeps_on_chip(&problem) {
            return self.fused.launch_parts(launcher, problem, 1);
        }
        let mut summary = Vec::new();
        for &ty in &self.summary {
            let word = Operand::in_workspace(launcher, ty, &line.without(shape))?;
            summary.push(Some(word));
        }
        let with_summary = |keep: &dyn Fn(&Operand) -> bool| {
            let kept = slots.iter().map(|slot| slot.clone().filter(|it| keep(it)));
            Vec::from_iter(kept.chain(summary.iter().cloned()))
        };
        let inputs = &slots[..self.fused.inputs()];
        self.first
            .launch(launcher, shape, line, inputs, &with_summary(&is_per_line))?;

        let Some(out) = out else {
            return Ok(());
        };
        let slots = with_summary(&|operand| !is_per_line(operand));
        self.second.launch(launcher, shape, line, out, &slots)
    }
}
