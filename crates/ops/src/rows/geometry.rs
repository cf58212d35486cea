//! How threads share a problem's rows, and what the kernel may assume of each operand.

use smallvec::SmallVec;
use warploom_runtime::lang::ir::Type;

use super::{Operand, Problem};

const VECTOR_BYTES: usize = 16;
pub(super) const SECTOR_BYTES: usize = 32;
pub(super) const LINE_BYTES: u32 = 128;
/// From this width on it pays to take the unaligned ends of a line apart, and the rest in vectors.
const PEEL_WIDTH: usize = 512;

/// What an operator does with a line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mode {
    /// Each element by itself, so a line can be cut anywhere.
    Pointwise,
    /// Several passes, so a line should stay on the chip.
    Passes(Pressure),
    /// One pass over each of the parts that the operator asks for.
    Parts,
    /// Likewise, with threads in the order of their elements.
    Ordered,
}

/// How many registers an operator needs besides those that hold its line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pressure {
    /// Hardly any, as a softmax.
    Low,
    /// A few sums and factors.
    Usual,
    /// The usual, and a few more for the rows that it may [retry](super::Row::retry_if).
    Retrying,
    /// Many, as a norm's gradient.
    High,
}

/// The stride of an operand along an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Step {
    Zero,
    One,
    Any,
}

/// What the kernel may assume of an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct OperandClass {
    pub(super) ty: Type,
    pub(super) has_memory: bool,
    pub(super) is_written: bool,
    /// Along the innermost axis of the rows, and of the line.
    pub(super) steps: [Step; 2],
    /// Whether it is contiguous, and each vector of it is aligned.
    pub(super) aligned: bool,
    /// Whether it has one value in memory for each row.
    pub(super) is_per_row: bool,
    pub(super) has_free_axis: bool,
    pub(super) chooser: Option<usize>,
    /// If it is [staged](super::staging), the elements of the vectors in which it is copied.
    pub(super) staged_vector: Option<u32>,
}

/// All that decides a kernel's code, the operator's closure aside.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Geometry {
    /// How many axes the rows have, and the line.
    pub(super) axes: [usize; 2],
    pub(super) classes: SmallVec<[Option<OperandClass>; 8]>,
    pub(super) lead: usize,
    /// The rows and the elements of the line that a thread takes at a time: a chunk.
    pub(super) chunk: [u32; 2],
    /// The chunks of a line that a thread has at once.
    pub(super) chunks: u32,
    /// The threads that share a line in each block, and the blocks that do.
    pub(super) threads: u32,
    pub(super) cluster: u32,
    pub(super) blocks_per_sm: u32,
    /// The lines that a block takes side by side, and how many times it does.
    pub(super) rows: u32,
    pub(super) repeats: u32,
    /// Whether some operand is contiguous along the rows, as in a transposition.
    pub(super) is_tiled: bool,
    /// Whether neighbouring threads have different rows.
    pub(super) across_rows: bool,
    /// Whether each warp has consecutive chunks of a span, as a scan needs, and whether they count
    /// from the line's end.
    pub(super) is_ordered: bool,
    pub(super) is_reversed: bool,
    /// Whether each thread's chunks are consecutive too, as they can be where its neighbours' rows fill
    /// a sector.
    pub(super) is_blocked: bool,
    /// See [`Problem::first_sum`]. A block with such slots takes rows in a loop.
    pub(super) first_sum: Option<usize>,
    /// Whether it is one pass that reduces. If that streams, it has a loop over whole spans, and takes the
    /// rest apart.
    pub(super) is_reduction: bool,
    /// Whether vectors start where the lead is aligned, which leaves single elements at both ends.
    pub(super) peels: bool,
    /// Whether a line is too long to hold, so that each pass loops over it.
    pub(super) streams: bool,
    /// Whether a line may be cut among several blocks or clusters.
    pub(super) has_parts: bool,
}

impl Geometry {
    /// All of one that follows from a problem. A pass that streams may take up to so many rows `together`.
    pub(super) fn of(problem: &Problem, mode: Mode, is_tiled: bool, together: usize) -> Self {
        let across_rows = !is_tiled && mode != Mode::Pointwise && problem.lies_across_rows();
        let (chunk, peels) = match across_rows {
            true => ([rows_of_vector(problem, mode, together), 1], false),
            false => choose_chunk(problem, mode, is_tiled),
        };
        let is_ordered = mode == Mode::Ordered;
        let bytes_across = problem.rows_per_block(mode) * problem.lead_bytes();
        let mut geometry = Self {
            axes: [problem.row_axes, problem.shape.len() - problem.row_axes],
            lead: problem.lead,
            chunk: chunk.map(|side| side as u32),
            is_tiled,
            across_rows,
            is_ordered,
            is_reversed: problem.is_reversed,
            is_blocked: is_ordered && bytes_across >= SECTOR_BYTES,
            first_sum: problem.first_sum,
            is_reduction: mode == Mode::Parts,
            peels,
            ..Self::default()
        };
        let class = |operand| classify(problem, operand, &geometry);
        let classes = problem.slots.iter().map(|slot| slot.as_ref().map(class));
        geometry.classes = classes.collect();
        geometry
    }

    /// The elements of a line that its threads have at once.
    pub(super) fn span(&self) -> u32 {
        self.chunk[1] * self.chunks * self.threads * self.cluster
    }

    /// Whether each part of a line [looks back](super::RowGroup::look_back) at the earlier ones.
    pub(super) fn is_chained(&self) -> bool {
        self.is_ordered && self.has_parts
    }

    /// Whether a reduction that streams takes a thread's elements of a line in runs.
    pub(super) fn has_runs(&self) -> bool {
        self.is_reduction && self.chunk[1] == 1 && self.axes[1] == 1
    }

    pub(super) fn is_staged(&self) -> bool {
        let mut classes = self.classes.iter().flatten();
        classes.any(|class| class.staged_vector.is_some())
    }

    /// Whether a chunk may reach past the last row. Its rows then share only what repeats.
    pub(super) fn is_ragged(&self) -> bool {
        self.chunk[0] > 1 && !self.is_tiled && !self.across_rows
    }

    /// The elements that the vectors of a peeled line start on a multiple of: a cache line, if
    /// there are threads for so long a head, and else one vector.
    pub(super) fn peeled_unit(&self, element_bytes: u32) -> u32 {
        let line = LINE_BYTES / element_bytes;
        if self.threads * self.cluster >= 2 * line && !self.is_ordered {
            line
        } else {
            self.chunk[1]
        }
    }
}

/// Whether an operand is contiguous along an axis, with every `count` elements of it aligned for
/// one access or a few.
fn is_aligned(operand: &Operand, axis: usize, count: usize) -> bool {
    let unit = (count * operand.unit() as usize).min(VECTOR_BYTES) / operand.unit() as usize;
    let mut others = operand
        .strides
        .iter()
        .enumerate()
        .filter(|&(other, _)| other != axis)
        .map(|(_, stride)| stride)
        .chain([&operand.free[1]]);
    operand.strides[axis] == 1
        && (operand.address / operand.unit()).is_multiple_of(unit as u64)
        && others.all(|stride| stride.is_multiple_of(unit))
}

/// Whether an operand is aligned for `count` elements wherever the lead is.
fn is_aligned_like(operand: &Operand, lead: &Operand, count: usize) -> bool {
    let offsets = |operand: &Operand| {
        operand
            .strides
            .iter()
            .copied()
            .chain([(operand.address / operand.unit()) as usize])
            .map(|offset| offset % count)
            .collect::<super::Dims>()
    };
    operand.strides.last() == Some(&1)
        && operand.free[1].is_multiple_of(count)
        && offsets(operand) == offsets(lead)
}

/// The operands that are contiguous along an axis, and decide how wide its vectors are. One that
/// repeats from row to row, or along the line, stays in the cache and may be read element by element.
fn contiguous<'p, 'a>(
    problem: &'p Problem<'a>,
    axis: usize,
) -> impl Iterator<Item = &'p Operand<'a>> {
    let others = match axis < problem.row_axes {
        true => problem.row_axes..problem.shape.len(),
        false => 0..problem.row_axes,
    };
    let is_large = move |operand: &&Operand| {
        let mut others = others.clone();
        operand.free[0] > 1
            || others.clone().all(|other| problem.shape[other] == 1)
            || others.any(|other| operand.strides[other] != 0)
    };
    let operands = &problem.slots[..problem.first_sum.unwrap_or(problem.slots.len())];
    operands
        .iter()
        .flatten()
        .filter(move |operand| operand.memory.is_some() && operand.strides[axis] == 1)
        .filter(is_large)
}

/// The elements of the widest vector along an axis. A thread reads at most a sector of any operand, or
/// else a warp's accesses would not coalesce. It writes one vector: two would each fill half of their
/// sectors, and no cache joins them on their way to L2.
fn widest(problem: &Problem, axis: usize) -> usize {
    let size = |operand: &Operand| operand.ty.bytes().max(2) as usize;
    let most = |operand: &Operand| match operand.is_written {
        true => VECTOR_BYTES / size(operand),
        false => SECTOR_BYTES / size(operand),
    };
    let wanted = contiguous(problem, axis).map(|operand| VECTOR_BYTES / size(operand));
    let allowed = contiguous(problem, axis).map(most);
    allowed.fold(wanted.max().unwrap_or(1), usize::min)
}

/// Those of the widest that is aligned.
pub(super) fn widest_aligned(problem: &Problem, axis: usize) -> usize {
    let widest = widest(problem, axis);
    let suits = |&count: &usize| {
        count <= widest
            && problem.shape[axis].is_multiple_of(count)
            && contiguous(problem, axis).all(|operand| is_aligned(operand, axis, count))
    };
    [8, 4, 2].into_iter().find(suits).unwrap_or(1)
}

/// The rows of a pointwise chunk. Operands that repeat from row to row, such as the statistics of
/// each channel, are loaded once for several rows if they would be most of the loads.
fn rows_that_share(problem: &Problem) -> usize {
    let [mut moved, mut repeated] = [0; 2];
    for operand in problem.slots.iter().flatten() {
        let bytes = operand.ty.bytes() as usize * usize::from(operand.memory.is_some());
        match problem.steps(operand) {
            [_, 0] => {}
            [0, _] if operand.free[0] == 1 => repeated += bytes,
            _ => moved += bytes,
        }
    }
    match moved {
        _ if moved == 0 || repeated < 2 * moved => 1,
        ..=4 => 8,
        _ => 4,
    }
}

/// The rows of a chunk, where lines lie across them.
fn rows_of_vector(problem: &Problem, mode: Mode, together: usize) -> usize {
    let most = match mode {
        // Each row has exchanges of its own, so it takes more only where a thread holds lines whole.
        Mode::Passes(_) => {
            let operands = problem.slots.iter().flatten();
            let narrowest = operands.map(|operand| operand.ty.bytes() as usize).min();
            (32 / problem.width().next_power_of_two()).max(4 / narrowest.unwrap_or(4))
        }
        _ => together,
    };
    widest_aligned(problem, problem.row_axes - 1).min(most.max(1))
}

/// The largest chunk that the operands with the most data allow, and whether it takes peeling.
fn choose_chunk(problem: &Problem, mode: Mode, is_tiled: bool) -> ([usize; 2], bool) {
    let line = problem.shape.len() - 1;
    let width = widest_aligned(problem, line);
    if is_tiled {
        return (
            [widest_aligned(problem, problem.row_axes - 1), width],
            false,
        );
    }
    let height = match mode {
        Mode::Pointwise => rows_that_share(problem),
        _ => 1,
    };
    let best = widest(problem, line);
    let is_alike = |lead: &Operand| {
        lead.strides[line] == 1
            && lead.free[0] == 1
            && contiguous(problem, line).all(|operand| is_aligned_like(operand, lead, best))
    };
    let peels = width < best
        && height == 1
        && problem.first_sum.is_none()
        && line == problem.row_axes
        && problem.width() >= PEEL_WIDTH
        && problem.slots[problem.lead].as_ref().is_some_and(is_alike);
    ([height, if peels { best } else { width }], peels)
}

fn classify(problem: &Problem, operand: &Operand, geometry: &Geometry) -> OperandClass {
    let Geometry {
        is_tiled, peels, ..
    } = *geometry;
    let chunk = geometry.chunk.map(|side| side as usize);
    let has_row_vectors = is_tiled || geometry.across_rows && chunk[0] > 1;
    let [row, line] = problem.steps(operand).map(|stride| {
        [Step::Zero, Step::One]
            .get(stride)
            .copied()
            .unwrap_or(Step::Any)
    });
    let aligned = match &problem.slots[problem.lead] {
        _ if operand.memory.is_none() => false,
        Some(lead) if peels => is_aligned_like(operand, lead, chunk[1]),
        _ if line == Step::One => is_aligned(operand, problem.shape.len() - 1, chunk[1]),
        _ => has_row_vectors && is_aligned(operand, problem.row_axes - 1, chunk[0]),
    };
    let knows_row_step = has_row_vectors && line != Step::One || chunk[0] > 1 && row == Step::Zero;
    let has_free_axis = operand.free != [1, 0];
    let line_strides = &operand.strides[problem.row_axes..];
    let is_per_row = operand.memory.is_some()
        && !has_free_axis
        && operand.chooser.is_none()
        && line_strides.iter().all(|&stride| stride == 0);
    OperandClass {
        ty: operand.ty,
        has_memory: operand.memory.is_some(),
        is_written: operand.is_written,
        steps: [if knows_row_step { row } else { Step::Any }, line],
        aligned,
        is_per_row,
        has_free_axis,
        chooser: operand.chooser,
        staged_vector: None,
    }
}
