//! The one reduction: in one kernel where there are rows enough to fill the device, and else in
//! two.

use std::sync::Arc;

use warploom_runtime::lang::ir::Type;
use warploom_runtime::{Device, Result, Stream};

use super::AnyReduction;
use crate::rows::{
    Axes, Dims, Item, MAX_LINE, Mode, Monoid, Operand, Problem, RowGroup, RowKernel, Word,
};
use crate::{Launcher, WorkspaceRef};

/// The blocks for each multiprocessor that keep memory busy, and are all resident at once.
const BLOCKS_PER_SM: usize = 4;
/// The fewest bytes that are worth a block of their own. One with many rows leaves many states, so
/// it takes twice as much.
const MIN_BYTES: usize = 16 << 10;
/// The words of state that a thread keeps, for all the rows that it reduces together.
const STATE_WORDS: usize = 28;
/// A line is in *short pieces* if each has fewer bytes than this, and there are at least so many.
const SHORT_PIECE_BYTES: usize = 512;
const MIN_PIECES: usize = 64;
/// A smaller tensor is not worth a second kernel for that.
const MIN_ELEMENTS: usize = 1 << 15;

/// Into how many parts each line of a problem should be cut.
fn parts_for(problem: &Problem, device: &Device) -> usize {
    let side_by_side = problem.rows_per_block(Mode::Parts);
    let blocks = problem.rows().div_ceil(side_by_side).max(1);
    let bytes = problem
        .width()
        .saturating_mul(side_by_side * problem.lead_bytes());
    // Two parts would save less time than the second kernel takes.
    let most = Some(bytes / MIN_BYTES / side_by_side.min(2))
        .filter(|&most| most > 3)
        .unwrap_or(1);
    (BLOCKS_PER_SM * device.sm_count() as usize / blocks)
        .min(most)
        .max(1)
}

/// The axes of a line along which slot 0 is best passed over. If the line lies in short pieces among
/// other lines', those are the axes that count the pieces. A piece's elements are then rows, and a
/// vector spans several lines.
pub(super) fn outer_axes(slots: &[Option<Operand>], shape: &[usize], line: Axes) -> Axes {
    let Some(Some(x)) = slots.first() else {
        return line;
    };
    let rows = (0..shape.len()).filter(|&axis| !line.contains(axis) && shape[axis] > 1);
    let strides = rows.map(|axis| x.strides[axis]);
    let Some(nearest) = strides.filter(|&stride| stride > 0).min() else {
        return line;
    };
    let outer = Axes::from_fn(shape.len(), |axis| {
        line.contains(axis) && (x.strides[axis] > nearest || shape[axis] == 1)
    });
    let pieces = outer.count(shape);
    let is_in_short_pieces = pieces >= MIN_PIECES
        && x.len() >= MIN_ELEMENTS
        && line.count(shape) / pieces < SHORT_PIECE_BYTES / x.ty.bytes() as usize;
    if is_in_short_pieces { outer } else { line }
}

#[derive(Debug)]
pub(crate) struct Reducer {
    /// Its slots are the inputs, the parts' states, and the outputs, with only one of the last two
    /// filled.
    first: RowKernel,
    /// Its slots are the parts' states, and the outputs.
    second: RowKernel,
    state: Vec<Type>,
}

impl Reducer {
    /// The counts say how many inputs are read in full, and how many slots they have in all.
    pub(crate) fn new(
        name: &'static str,
        device: &Device,
        [inputs, slots]: [usize; 2],
        steps: Box<dyn AnyReduction>,
    ) -> Self {
        let state = steps.state();
        let words = state.len();
        let shared = Arc::<dyn AnyReduction>::from(steps);
        let steps = shared.clone();
        let of_elements = move |group: &RowGroup| reduce_elements(&*steps, group, slots);
        let of_states = move |group: &RowGroup| reduce_states(&*shared, group);
        let together = 1 << (STATE_WORDS / words).max(1).ilog2();
        let kernel = |sizes, body| RowKernel::of_groups(name, device, Mode::Parts, sizes, body);
        Self {
            first: kernel([inputs, together], Box::new(of_elements)),
            second: kernel([words, 1], Box::new(of_states)),
            state,
        }
    }

    /// See [`Plan::run_with`](crate::Plan::run_with).
    pub(crate) fn run_with(
        &self,
        workspace: WorkspaceRef,
        stream: &Stream,
        launches: &mut dyn FnMut(&mut Launcher) -> Result<()>,
    ) -> Result<()> {
        self.first.run_with(workspace, stream, launches)
    }

    pub(crate) fn launch(
        &self,
        launcher: &mut Launcher,
        shape: &[usize],
        line: Axes,
        inputs: &[Option<Operand>],
        outputs: &[Option<Operand>],
    ) -> Result<()> {
        let name = self.first.name();
        let outer = outer_axes(inputs, shape, line);
        let slots = [inputs, &vec![None; self.state.len()], outputs].concat();
        let has_pieces = outer.count(shape) < line.count(shape);
        let slots = if has_pieces { inputs } else { &slots };
        let whole = Problem::new(name, shape, Some(outer), 0, slots)?;
        let parts = parts_for(&whole, launcher.device());
        if whole.rows() == 0 || parts == 1 && whole.width() <= MAX_LINE && !has_pieces {
            return self.first.launch_parts(launcher, whole, 1);
        }

        let broadcast = inputs.iter().map(|input| {
            input
                .clone()
                .map(|input| input.broadcast(name, "an input", shape))
                .transpose()
        });
        let launches = sections(shape.into(), outer, broadcast.collect::<Result<_>>()?);
        // The parts are along a further axis, the last, so that the second kernel's lines are dense.
        let last = shape.len();
        let mut states = outer.without(shape);
        states.push(parts * launches.len());
        let partial = self
            .state
            .iter()
            .map(|&ty| Operand::in_workspace(launcher, ty, &states))
            .collect::<Result<Vec<_>>>()?;
        for (index, (shape, mut slots)) in launches.into_iter().enumerate() {
            let own = index * parts..(index + 1) * parts;
            for word in &partial {
                let by_part = word.slice(last, own.clone()).free(last, None);
                slots.push(Some(by_part.squeeze(last)));
            }
            let problem = Problem::new(name, &shape, Some(outer), 0, &slots)?;
            self.first.launch_parts(launcher, problem, parts)?;
        }
        let mut outputs = outputs.to_vec();
        for output in outputs.iter_mut().flatten() {
            output.insert(output.shape.len());
        }
        let slots = Vec::from_iter(partial.into_iter().map(Some).chain(outputs));
        let line = Axes::from_fn(last + 1, |axis| axis == last || line.contains(axis));
        self.second.launch_rows(launcher, &states, line, &slots)
    }
}

/// The first kernel, whose inputs have so many `slots`.
fn reduce_elements(steps: &dyn AnyReduction, group: &RowGroup, slots: usize) {
    let is_first_try = group.rows().all(|row| !row.is_retry());
    let abridge = |state: &[Word]| steps.abridge(state).filter(|_| is_first_try);
    let shorten = |state: &[Word]| abridge(state).map_or(state.into(), |(state, _)| state);
    let combine = |a: &[Word], b: &[Word]| shorten(&steps.combine(&shorten(a), &shorten(b)));
    let monoid = Monoid {
        identity: steps.identity(),
        operation: Box::new(combine),
    };
    let of_run = |items: &[Item]| {
        let quick = is_first_try.then(|| steps.lift_run(items)).flatten();
        quick.unwrap_or_else(|| monoid.of_items(items, &|item| shorten(&steps.lift(item))))
    };
    let words = monoid.identity.len();
    let totals = group.reduce(group.all(), &monoid, &of_run);
    let rows = || group.rows().zip(totals.chunks(words));
    for (row, total) in rows() {
        if let Some((_, is_right)) = abridge(total) {
            row.retry_if(row.any(!is_right));
        }
    }
    group.in_first_thread(&|| {
        for (row, total) in rows() {
            match row.has(slots) {
                true => row.set_words(slots, row.part(), total),
                false => steps.finish(&row, slots + words, total),
            }
        }
    });
}

/// The second kernel.
fn reduce_states(steps: &dyn AnyReduction, group: &RowGroup) {
    let monoid = Monoid {
        identity: steps.identity(),
        operation: Box::new(|a, b| steps.combine(a, b)),
    };
    let types = steps.state();
    let of_run = |items: &[Item]| monoid.of_items(items, &|item| item.words(0, &types));
    let totals = group.reduce(group.all(), &monoid, &of_run);
    group.in_first_thread(&|| {
        for (row, total) in group.rows().zip(totals.chunks(types.len())) {
            steps.finish(&row, types.len(), total);
        }
    });
}

/// Cuts lines that are too long for one launch.
fn sections(
    shape: Dims,
    line: Axes,
    inputs: Vec<Option<Operand>>,
) -> Vec<(Dims, Vec<Option<Operand>>)> {
    let longest = (0..shape.len())
        .filter(|&axis| line.contains(axis))
        .max_by_key(|&axis| shape[axis]);
    let Some(axis) = longest.filter(|_| line.count(&shape) > MAX_LINE) else {
        return vec![(shape, inputs)];
    };
    let half = shape[axis].next_power_of_two() / 2;
    let section = |range: std::ops::Range<usize>| {
        let mut shape = shape.clone();
        shape[axis] = range.len();
        sections(
            shape,
            line,
            inputs
                .iter()
                .map(|input| input.as_ref().map(|input| input.slice(axis, range.clone())))
                .collect(),
        )
    };
    [0..half, half..shape[axis]]
        .into_iter()
        .flat_map(section)
        .collect()
}
