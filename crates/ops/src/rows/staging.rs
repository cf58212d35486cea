//! Short lines that are not whole aligned vectors. A block's rows are then one run of memory, which it
//! copies to shared memory and back. So its accesses coalesce, though each thread has a line of its own.

use warploom_runtime::lang::{AnyView, Layout, Scalar, Val, block_size, sync_block, thread_index};

use super::class::MAX_CHUNKS;
use super::geometry::{Geometry, OperandClass, widest_aligned};
use super::kernel::{Context, Slot};
use super::values::with_bits;
use super::{Mode, Operand, Problem};
use crate::operand::VECTOR_BYTES;

/// A thread has up to so many bytes of all tiles.
const THREAD_BYTES: usize = 160;
/// With more threads for a line, they may as well read it where it is.
const MAX_THREADS: usize = 2;

/// Which of a problem's operands are staged.
pub(super) struct Staging {
    /// For each slot, the elements of the vectors in which it is copied.
    vectors: Vec<Option<u32>>,
    /// The threads that share a line.
    pub(super) threads: usize,
}

impl Staging {
    /// That of a problem whose first slots are `inputs`, if it gains by one. All of an output's tile
    /// is stored and none of an input's, so a slot that may be written must be known to be used so.
    pub(super) fn of(
        problem: &Problem,
        mode: Mode,
        inputs: usize,
        is_known: &dyn Fn(usize) -> bool,
    ) -> Option<Self> {
        let (width, line) = (problem.width(), problem.row_axes);
        let vector = widest_aligned(problem, line);
        let is_narrow = vector * problem.lead_bytes() < VECTOR_BYTES as usize;
        let is_plain = problem.shape.len() == line + 1 && problem.first_sum.is_none();
        // The cache joins a few loads, but no stores. Several passes are bound by their instructions
        // before that matters, and staging adds some.
        let is_bound_by_stores = problem.writes_lines() && !matches!(mode, Mode::Passes(_));
        let few = if is_bound_by_stores { 1 } else { 4 };
        if !is_plain || !is_narrow || width <= few * vector {
            return None;
        }
        let vector = |(slot, operand): (usize, &Option<Operand>)| {
            let operand = operand.as_ref()?;
            let is_whole = if operand.is_written {
                is_known(slot)
            } else {
                slot < inputs
            };
            let is_run = operand.is_dense() && operand.memory.is_some() && operand.free == [1, 0];
            let alignment = 1 << (operand.address | u64::from(VECTOR_BYTES)).trailing_zeros();
            (is_whole && is_run).then(|| alignment / operand.ty.bytes())
        };
        let vectors = Vec::from_iter(problem.slots.iter().enumerate().map(vector));
        let size = |(vector, operand): (&Option<u32>, &Option<Operand>)| {
            vector
                .and(operand.as_ref())
                .map_or(0, |it| it.ty.bytes() as usize)
        };
        let all_bytes: usize = vectors.iter().zip(&problem.slots).map(size).sum();
        let share = MAX_CHUNKS.min(THREAD_BYTES.checked_div(all_bytes)?);
        let threads = (share > 0).then(|| width.div_ceil(share))?;
        (vectors[problem.lead].is_some() && threads <= MAX_THREADS)
            .then_some(Self { vectors, threads })
    }

    /// Tells a geometry which of its operands are staged.
    pub(super) fn mark(&self, geometry: &mut Geometry) {
        geometry.chunk[0] = 1;
        for (class, &vector) in geometry.classes.iter_mut().zip(&self.vectors) {
            if let Some(class) = class {
                class.staged_vector = vector;
            }
        }
    }

    /// The problem as a thread meets it: a tile starts on a whole vector.
    pub(super) fn in_tiles<'a>(&self, problem: &Problem<'a>) -> Problem<'a> {
        let mut problem = problem.clone();
        for (vector, operand) in self.vectors.iter().zip(&mut problem.slots) {
            if let (Some(_), Some(operand)) = (vector, operand) {
                operand.address = 0;
            }
        }
        problem
    }
}

/// The most chunks that a thread's share of the tiles has room for.
pub(super) fn staged_chunks(geometry: &Geometry) -> u32 {
    let staged = geometry
        .classes
        .iter()
        .flatten()
        .filter(|class| class.staged_vector.is_some());
    let bytes: u32 = staged
        .map(|class| class.ty.bytes() * geometry.chunk[1])
        .sum();
    (THREAD_BYTES as u32).checked_div(bytes).unwrap_or(u32::MAX)
}

/// The elements that the tile of a staged operand has room for.
fn tile_len(geometry: &Geometry) -> u32 {
    geometry.rows * geometry.repeats * geometry.span()
}

/// A block's rows of one operand.
pub(super) struct Tile {
    shared: AnyView,
    /// Where the operand starts.
    address: Val<u64>,
    vector: u32,
}

impl Tile {
    pub(super) fn new(class: OperandClass, geometry: &Geometry, address: Val<u64>) -> Option<Self> {
        class.staged_vector.map(|vector| Self {
            shared: AnyView::shared(
                with_bits!(class.ty, Bits => Bits::TYPE),
                &[tile_len(geometry)],
            ),
            address,
            vector,
        })
    }

    /// So many elements from a byte of it on, as a chunk's view. Those past its end are the last.
    pub(super) fn chunk(&self, byte: Val<u64>, width: u32) -> AnyView {
        let last = self.shared.shape()[0] - width;
        let first = (byte.cast::<u32>() / self.shared.element().bytes()).min(last);
        let first = first & !(width - 1);
        self.shared
            .transform(|layout| layout.slice(0, first, width).insert(0).insert(0))
    }
}

impl Context<'_> {
    /// Copies a block's rows of the staged inputs to their tiles, or the outputs' from theirs.
    pub(super) fn copy_tiles(&self, first_row: Val<u32>, rows: Val<u32>, is_output: bool) {
        let is_wanted = |&(slot, _): &(usize, &Option<Slot>)| (slot >= self.inputs) == is_output;
        let slots = self.slots.iter().enumerate().filter(is_wanted);
        let tiles = Vec::from_iter(slots.filter_map(|(_, slot)| slot.as_ref()?.tile.as_ref()));
        if tiles.is_empty() {
            return;
        }
        let room = tile_len(self.geometry);
        let len = (rows * self.width).min(room);
        let mut moves = Vec::new();
        if is_output {
            sync_block();
        }
        for tile in tiles {
            let ty = tile.shared.element();
            let first = first_row.cast::<u64>() * self.width.cast::<u64>();
            let address = tile.address + first * u64::from(ty.bytes());
            let address = address & !u64::from(tile.vector * ty.bytes() - 1);
            let whole = len & !(tile.vector - 1);
            let mut take = |at: Val<u32>, count: u32, end: Val<u32>| {
                // SAFETY: these are the operand's elements, which are consecutive.
                let global = unsafe {
                    AnyView::from_raw_parts(ty, address, Layout::dense([end]), is_output)
                };
                let shared = tile.shared.transform(|layout| layout.slice(0, 0, end));
                let (from, to) = if is_output {
                    (shared, global)
                } else {
                    (global, shared)
                };
                moves.push((to, at, from.load_padded(&[at], count)));
            };
            for start in (0..room).step_by((block_size() * tile.vector) as usize) {
                take(start + thread_index() * tile.vector, tile.vector, whole);
            }
            if tile.vector > 1 {
                take(whole + thread_index(), 1, len);
            }
        }
        for (to, at, values) in moves {
            to.store_clipped(&[at], &values);
        }
        if !is_output {
            sync_block();
        }
    }
}
