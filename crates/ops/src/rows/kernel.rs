//! The row kernel's outer part: its arguments, its grid, and which row and part each thread has.

use warploom_runtime::lang::{
    self, DeviceIterator, Feature, In, Layout, MAX_EXTENT, Parameter, Target, Val,
    await_cluster_start, block_index, ir, overlap_launch, range, set_block, set_blocks_per_sm,
    set_cluster, set_grid, thread_index, when,
};
use warploom_runtime::{Binder, Result};

use super::geometry::{Geometry, LINE_BYTES, OperandClass, Step};
use super::operator::Body;
use super::staging::Tile;
use super::sums::Sums;
use super::{MAX_LINE, Problem, RowGroup, take_ticket};

/// How many blocks ahead of its own a part of a scan prefetches: about as many as run at once.
const PARTS_AHEAD: u32 = 256;

/// An operand, as the kernel has it. Strides are in bytes.
pub(super) struct Slot {
    pub(super) class: OperandClass,
    pub(super) address: Val<u64>,
    pub(super) strides: Vec<Val<u64>>,
    pub(super) free_extent: Val<u32>,
    pub(super) free_stride: Val<u64>,
    /// What the address of each of its chunks is a multiple of.
    pub(super) alignment: u64,
    /// If it is staged. Its addresses then count from the start of that.
    pub(super) tile: Option<Tile>,
}

/// What a thread knows of the launch, and of its own place in it.
pub(super) struct Context<'a> {
    pub(super) geometry: &'a Geometry,
    pub(super) inputs: usize,
    pub(super) extents: Vec<Val<u32>>,
    /// The [groups](RowGroup) along each axis of the rows.
    pub(super) groups: Vec<Val<u32>>,
    pub(super) slots: Vec<Option<Slot>>,
    pub(super) width: Val<u32>,
    /// The elements of each part of a line.
    pub(super) length: Val<u32>,
    pub(super) parts: Val<u32>,
    pub(super) sums: Sums,
    /// This thread's place among those of its line in its block.
    pub(super) thread: Val<u32>,
}

impl Context<'_> {
    pub(super) fn slot(&self, slot: usize) -> Option<&Slot> {
        self.slots.get(slot)?.as_ref()
    }

    /// Inputs that are read late, as a norm's weights are, would cost a second wait for DRAM. So the
    /// first block brings their first row into L2 while the kernel before this one ends.
    fn prefetch_late_inputs(&self) {
        let Geometry {
            threads,
            rows,
            axes,
            ..
        } = *self.geometry;
        let threads = threads * rows;
        let reach = threads * LINE_BYTES;
        let is_read_along_line = |Slot { class, tile, .. }: &&Slot| {
            let is_read = class.has_memory && !class.is_written && !class.has_free_axis;
            is_read && class.steps[1] == Step::One && axes[1] == 1 && tile.is_none()
        };
        for slot in self
            .slots
            .iter()
            .skip(self.inputs)
            .flatten()
            .filter(is_read_along_line)
        {
            let size = slot.class.ty.bytes();
            let shape = [
                block_index().eq(0).cast(),
                self.width.min(reach / size) * size,
            ];
            let layout = Layout::strided(shape, [0u64, 1].map(Val::from));
            // SAFETY: these are bytes of the operand's first row.
            let bytes = unsafe { In::<u8, 2>::from_raw_parts(slot.address, layout) };
            bytes
                .window([0, 0], [1, reach])
                .prefetch(thread_index(), threads);
        }
    }

    /// Each slot's address, moved to these coordinates of the line.
    pub(super) fn along(&self, starts: &[Val<u64>], at: &[Val<u32>]) -> Vec<Val<u64>> {
        let moved = |(&start, slot): (_, &Option<Slot>)| match slot {
            Some(slot) => advance(start, at, &slot.strides[self.geometry.axes[0]..]),
            None => start,
        };
        starts.iter().zip(&self.slots).map(moved).collect()
    }
}

/// Gives a launch what [`trace`] declares.
pub(super) fn bind<'a>(
    problem: &Problem<'a>,
    [parts, length]: [usize; 2],
    binder: &mut Binder<'a>,
) -> Result<()> {
    for &count in [parts, length].iter().chain(&problem.shape) {
        binder.scalar(count as u32);
    }
    for operand in problem.slots.iter().flatten() {
        binder
            .scalar(operand.address)
            .scalar(operand.free[0] as u32);
        for &stride in [&operand.free[1]].into_iter().chain(&operand.strides) {
            binder.scalar((stride as u64).wrapping_mul(operand.unit()));
        }
        operand
            .memory
            .into_iter()
            .for_each(|memory| _ = binder.hold(memory));
    }
    Ok(())
}

/// The coordinates of the `index`th element of a shape.
pub(super) fn coordinates(mut index: Val<u32>, extents: &[Val<u32>]) -> Vec<Val<u32>> {
    let mut coordinates = vec![index; extents.len()];
    for (coordinate, extent) in coordinates.iter_mut().zip(extents).skip(1).rev() {
        (index, *coordinate) = (index / extent.max(1), index % extent.max(1));
    }
    coordinates[0] = index;
    coordinates
}

/// `start + Σ coordinate · stride`.
pub(super) fn advance(start: Val<u64>, coordinates: &[Val<u32>], strides: &[Val<u64>]) -> Val<u64> {
    coordinates
        .iter()
        .zip(strides)
        .fold(start, |address, (at, &stride)| {
            address + at.cast::<u64>() * stride
        })
}

impl Slot {
    fn declare(name: &str, class: OperandClass, geometry: &Geometry) -> Self {
        let [row_axes, line_axes] = geometry.axes;
        let size = if class.has_memory {
            class.ty.bytes()
        } else {
            1
        };
        let count = geometry.chunk[usize::from(class.steps[1] == Step::One)];
        let alignment = u64::from(if class.aligned {
            (count * size).min(16)
        } else {
            size
        });
        // The masks change nothing, but show the compiler what is aligned. A peeled line is aligned
        // only past its head.
        let mask = !(if geometry.peels {
            size.into()
        } else {
            alignment
        } - 1);
        let address = Val::<u64>::declare(name);
        let tile = Tile::new(class, geometry, address);
        let free_extent = Val::<u32>::declare(&format!("{name}.extent"));
        let mut strides: Vec<_> = (0..=row_axes + line_axes)
            .map(|axis| Val::<u64>::declare(&format!("{name}.strides[{axis}]")))
            .collect();
        let free_stride = strides.remove(0) & !(alignment - 1);
        strides
            .iter_mut()
            .for_each(|stride| *stride = *stride & mask);
        for (step, axis) in class
            .steps
            .into_iter()
            .zip([row_axes - 1, row_axes + line_axes - 1])
        {
            strides[axis] = match step {
                Step::Zero => 0.into(),
                Step::One => u64::from(size).into(),
                Step::Any => strides[axis],
            };
        }
        let (free_extent, free_stride) = if class.has_free_axis {
            (free_extent.min(MAX_EXTENT), free_stride)
        } else {
            (1.into(), 0.into())
        };
        Self {
            class,
            address: address & mask,
            tile,
            strides,
            free_extent,
            free_stride,
            alignment,
        }
    }
}

/// Runs `body` again, a row at a time, for the rows of a thread's `own` groups that need a
/// [retry](super::Row::retry_if).
fn retry(context: &Context, own: &[RowGroup], number: impl Fn(Val<u32>) -> Val<u32>, body: &Body) {
    let are_kept = own.iter().flat_map(|group| group.are_kept.borrow().clone());
    let bits = are_kept.rev().fold(Val::from(0u32), |bits, is_kept| {
        bits << 1 | (!is_kept).cast::<u32>()
    });
    if bits.constant() == Some(0) {
        return;
    }
    let height = context.geometry.chunk[0];
    let turns = own.len() as u32 * height;
    when(context.any_row(bits.ne(0)), || {
        range(0, turns).for_each(|turn| {
            let repeat = turn / height;
            let needs_retry = (bits >> turn & 1).ne(0);
            // By way of the choice, its addresses are not the first try's, which would then hold
            // registers to the end.
            let number = needs_retry.select(number(repeat), 0);
            let place = [number, own[0].part];
            let group = RowGroup::new(context, place, needs_retry, Some(turn % height));
            body(&group);
            group.flush();
            if turns > 1 {
                context.end_exchanges();
            }
        });
    });
}

pub(super) fn trace(
    name: &str,
    target: Target,
    geometry: &Geometry,
    inputs: usize,
    body: &Body,
) -> Result<ir::Kernel, lang::Error> {
    let &Geometry {
        axes: [row_axes, line_axes],
        chunk,
        threads,
        cluster,
        rows,
        repeats,
        ..
    } = geometry;
    let program = lang::trace(name, target, &[], |()| {
        let count = |name: &str| Val::<u32>::declare(name).min(MAX_LINE as u32);
        let (parts, length) = (count("parts").max(1), count("length"));
        let extents: Vec<_> = (0..row_axes + line_axes)
            .map(|axis| count(&format!("shape[{axis}]")))
            .collect();
        let declare = |(slot, class): (usize, &Option<OperandClass>)| {
            class.map(|class| Slot::declare(&format!("operand{slot}"), class, geometry))
        };
        let slots = Vec::from_iter(geometry.classes.iter().enumerate().map(declare));
        let product = |extents: &[Val<u32>]| {
            extents
                .iter()
                .fold(Val::from(1), |product: Val<u32>, &extent| product * extent)
                .min(MAX_LINE as u32)
        };
        let mut groups = extents[..row_axes].to_vec();
        groups[row_axes - 1] = groups[row_axes - 1].div_ceil(chunk[0]);
        let total = product(&groups);
        let width = product(&extents[row_axes..]);
        let (parts, length) = if geometry.has_parts {
            (parts, length)
        } else {
            (1.into(), width)
        };

        let per_block = rows * repeats;
        set_block([threads * rows]);
        set_blocks_per_sm(geometry.blocks_per_sm);
        set_cluster(cluster);
        let blocks = total.div_ceil(per_block);
        let sums = Sums::new(geometry, &slots);
        let clusters = sums.count().unwrap_or(blocks * parts);
        set_grid([clusters * cluster]);
        // SAFETY: no thread has touched global memory yet.
        let await_inputs = || unsafe { overlap_launch() };
        let index = match slots.last() {
            Some(Some(statuses)) if geometry.is_chained() => {
                await_inputs();
                take_ticket(&statuses.first_word())
            }
            _ => block_index() / cluster,
        };
        let thread = thread_index();
        let (thread, side) = if geometry.across_rows {
            (thread / rows, thread % rows)
        } else {
            (thread % threads, thread / threads)
        };
        // Blocks run together if their rows share sectors or pages of memory: those of lines that lie
        // across rows, and the few rows of a narrow transposition.
        let rows_go_first = match geometry.is_tiled {
            true => blocks.lt(parts / 16),
            false => (geometry.across_rows && geometry.has_parts).into(),
        };
        let place_of = |index: Val<u32>| {
            let block = rows_go_first.select(index % blocks.max(1), index / parts);
            [
                block,
                rows_go_first.select(index / blocks.max(1), index % parts),
            ]
        };
        let place = place_of(index);
        let context = Context {
            geometry,
            inputs,
            extents,
            groups,
            slots,
            width,
            length,
            parts,
            sums,
            thread,
        };

        if !geometry.is_chained() {
            if target.has(Feature::DependentLaunch) {
                context.prefetch_late_inputs();
            }
            await_inputs();
        }
        let number = |block: Val<u32>, repeat: Val<u32>| {
            block.min(blocks) * per_block + side + repeat * rows
        };
        // All loads come before any store, which could alias them and so hold them back.
        let groups_of = |[block, part]: [Val<u32>; 2]| {
            let numbers = (0..repeats).map(|repeat| number(block, repeat.into()));
            let group =
                |number: Val<u32>| RowGroup::new(&context, [number, part], number.lt(total), None);
            Vec::from_iter(numbers.map(group))
        };
        let prefetch = |index| {
            groups_of(place_of(index))
                .iter()
                .for_each(RowGroup::prefetch)
        };
        let work = |block, own: &[RowGroup]| {
            own.iter().for_each(body);
            own.iter().for_each(RowGroup::flush);
            retry(&context, own, |repeat| number(block, repeat), body);
        };
        if geometry.first_sum.is_none() {
            let first_row = (place[0].min(blocks) * per_block).min(total);
            let own_rows = (total - first_row).min(per_block);
            context.copy_tiles(first_row, own_rows, false);
            let own = groups_of(place);
            if geometry.is_chained() {
                // Memory then stays busy while the parts wait for one another.
                when((index + PARTS_AHEAD).lt(clusters), || {
                    prefetch(index + PARTS_AHEAD)
                });
            }
            await_cluster_start();
            work(place[0], &own);
            return context.copy_tiles(first_row, own_rows, true);
        }
        await_cluster_start();
        range(index, blocks)
            .step_by(clusters.max(1))
            .for_each(|index| {
                let own = groups_of(place_of(index));
                prefetch(index + clusters);
                work(index, &own);
                context.end_exchanges();
            });
        context.store_sums(index);
    });
    program.map(lang::Program::into_ir)
}
