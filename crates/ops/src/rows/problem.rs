//! A problem for the row kernel, in its simplest form: the fewest axes, in the order that suits
//! memory.

use smallvec::SmallVec;
use warploom_runtime::{Result, ensure};

use super::capacity::bytes_across;
use super::{Dims, Mode, Operand};

/// The most elements of a line, and the most rows, of one launch.
pub(crate) const MAX_LINE: usize = (1 << 31) - (1 << 24);

/// A set of axes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Axes(u64);

impl Axes {
    /// These axes of `rank`, where −1 is the last. An error is the `operation`'s.
    pub fn new(operation: &'static str, axes: &[isize], rank: usize) -> Result<Self> {
        ensure!(
            rank <= 24,
            operation,
            "a tensor has {rank} axes, and the limit is 24"
        );
        let mut set = Self(0);
        for &axis in axes {
            let index = if axis < 0 {
                rank.wrapping_add_signed(axis)
            } else {
                axis as usize
            };
            ensure!(
                index < rank,
                operation,
                "there is no axis {axis} in {rank} axes"
            );
            ensure!(
                !set.contains(index),
                operation,
                "axis {axis} is named twice"
            );
            set.0 |= 1 << index;
        }
        Ok(set)
    }

    pub(crate) fn from_fn(rank: usize, has: impl Fn(usize) -> bool) -> Self {
        Self(
            (0..rank)
                .filter(|&axis| has(axis))
                .map(|axis| 1 << axis)
                .sum(),
        )
    }

    pub(crate) fn contains(self, axis: usize) -> bool {
        self.0.unbounded_shr(axis as u32) & 1 == 1
    }

    pub(crate) fn first(self) -> usize {
        self.0.trailing_zeros() as usize
    }

    /// A shape with ones along these.
    pub(crate) fn without(self, shape: &[usize]) -> Dims {
        Self(!self.0).only(shape)
    }

    /// A shape with ones along all others.
    pub(crate) fn only(self, shape: &[usize]) -> Dims {
        shape
            .iter()
            .enumerate()
            .map(|(axis, &extent)| if self.contains(axis) { extent } else { 1 })
            .collect()
    }

    /// The elements along these.
    pub(crate) fn count(self, shape: &[usize]) -> usize {
        product(&self.only(shape))
    }
}

fn product(extents: &[usize]) -> usize {
    extents
        .iter()
        .fold(1, |product, &extent| product.saturating_mul(extent))
}

/// Operands, in slots that may be empty, over one shape: at least one axis of rows, and then at
/// least one of the line.
#[derive(Clone)]
pub(crate) struct Problem<'a> {
    pub(super) shape: Dims,
    pub(super) row_axes: usize,
    pub(crate) slots: SmallVec<[Option<Operand<'a>>; 4]>,
    /// The slot whose strides order the axes.
    pub(super) lead: usize,
    /// Whether an [ordered](Mode::Ordered) pass goes from the line's end to its start.
    pub(crate) is_reversed: bool,
    /// The first of the slots that are [sums over the rows](super::Row::sum_over_rows), which are the last.
    pub(crate) first_sum: Option<usize>,
}

impl<'a> Problem<'a> {
    /// Each operand must broadcast to `shape`. With no `line`, the lead's fastest axis becomes one.
    pub(crate) fn new(
        operation: &'static str,
        shape: &[usize],
        line: Option<Axes>,
        lead: usize,
        slots: &[Option<Operand<'a>>],
    ) -> Result<Self> {
        ensure!(
            slots.get(lead).is_some_and(Option::is_some),
            operation,
            "slot {lead} has no operand"
        );
        let holds_indices = |slot: usize| matches!(slots.get(slot), Some(Some(it)) if it.ty.is_integer() && it.chooser.is_none());
        let are_indexed = slots
            .iter()
            .flatten()
            .all(|operand| operand.chooser.is_none_or(holds_indices));
        ensure!(
            are_indexed,
            operation,
            "an operand is indexed by a slot that has no plain integers"
        );
        let mut given = SmallVec::<[Option<Operand<'a>>; 4]>::from(slots);
        for operand in given.iter_mut().flatten() {
            // An empty operand has not even the element at which a row starts.
            if operand.is_empty() {
                operand.free = [0; 2];
            }
            operand.broadcast_in_place(operation, "an input", shape)?;
        }
        let lead_strides = given[lead].as_ref().map_or(shape, |lead| &lead.strides);
        let group = |is_line: bool| {
            let mut axes: Dims = (0..shape.len())
                .filter(|&axis| {
                    shape[axis] != 1 && line.unwrap_or_default().contains(axis) == is_line
                })
                .collect();
            // An axis along which the lead repeats goes outermost.
            axes.sort_by_key(|&axis| std::cmp::Reverse(lead_strides[axis].wrapping_sub(1)));
            // Each entry is an extent, and the innermost of the axes that were merged into it.
            let mut merged = SmallVec::<[(usize, Option<usize>); 6]>::new();
            for axis in axes {
                let continues = |outer: usize| {
                    given.iter().flatten().all(|operand| {
                        operand.strides[outer] == operand.strides[axis].wrapping_mul(shape[axis])
                    })
                };
                match merged.last_mut() {
                    Some((extent, Some(outer))) if continues(*outer) => {
                        (*extent, *outer) = (extent.saturating_mul(shape[axis]), axis)
                    }
                    _ => merged.push((shape[axis], Some(axis))),
                }
            }
            if merged.iter().any(|&(extent, _)| extent == 0) {
                smallvec::smallvec![(0, None)]
            } else {
                merged
            }
        };
        let (mut rows, mut along) = (group(false), group(true));
        // Empty tensors may have any number of rows. With no element to write, none needs visiting.
        if shape.contains(&0)
            && slots
                .iter()
                .flatten()
                .filter(|operand| operand.is_written)
                .all(Operand::is_empty)
        {
            rows = smallvec::smallvec![(0, None)];
        }
        along.extend(line.is_none().then(|| rows.pop()).flatten());
        [&mut rows, &mut along]
            .into_iter()
            .filter(|axes| axes.is_empty())
            .for_each(|axes| axes.push((1, None)));

        let axes = || rows.iter().chain(&along);
        let shape: Dims = axes().map(|&(extent, _)| extent).collect();
        for operand in given.iter_mut().flatten() {
            operand.strides = axes()
                .map(|&(_, axis)| axis.map_or(0, |axis| operand.strides[axis]))
                .collect();
            operand.shape = Dims::from_slice(&shape);
        }
        Ok(Self {
            slots: given,
            shape,
            row_axes: rows.len(),
            lead,
            is_reversed: false,
            first_sum: None,
        })
    }

    pub(crate) fn rows(&self) -> usize {
        product(&self.shape[..self.row_axes])
    }

    pub(crate) fn width(&self) -> usize {
        product(&self.shape[self.row_axes..])
    }

    /// The size of an element of the lead.
    pub(crate) fn lead_bytes(&self) -> usize {
        let lead = self.slots[self.lead].as_ref();
        lead.map_or(4, |lead| lead.ty.bytes() as usize)
    }

    /// Whether an output has the line's axes.
    pub(super) fn writes_lines(&self) -> bool {
        let mut outputs = self.slots.iter().flatten().filter(|it| it.is_written);
        outputs.any(|output| self.steps(output)[1] != 0)
    }

    /// The rows that a block takes side by side, if they are long.
    pub(crate) fn rows_per_block(&self, mode: Mode) -> usize {
        match self.lies_across_rows() {
            true => {
                let neighbours = self.shape[self.row_axes - 1].next_power_of_two();
                neighbours.min(bytes_across(mode) / self.lead_bytes())
            }
            false => 1,
        }
    }

    /// An operand's strides along the innermost axis of the rows, and of the line.
    pub(super) fn steps(&self, operand: &Operand) -> [usize; 2] {
        [self.row_axes, self.shape.len()].map(|end| operand.strides[end - 1])
    }

    /// Whether neighbouring rows are nearer in memory than neighbours along the line.
    pub(crate) fn lies_across_rows(&self) -> bool {
        self.slots[self.lead].as_ref().is_some_and(|lead| {
            let [row, line] = self.steps(lead);
            // Neighbouring rows of a lead that is gathered are not neighbours in memory.
            row != 0 && row < line && lead.chooser.is_none()
        })
    }

    /// Makes innermost among the rows an axis along which an input is contiguous, if it is not so
    /// along the line.
    pub(super) fn expose_transposition(&mut self) -> bool {
        let contiguous = |operand: &Operand| {
            operand.strides[..self.row_axes]
                .iter()
                .position(|&stride| stride == 1)
        };
        let mut transposed = self
            .slots
            .iter()
            .flatten()
            .filter(|operand| operand.memory.is_some() && self.steps(operand)[1] > 1);
        let Some(axis) = transposed.find_map(contiguous) else {
            return false;
        };
        let operands = self
            .slots
            .iter_mut()
            .flatten()
            .flat_map(|operand| [&mut operand.shape, &mut operand.strides]);
        operands
            .chain([&mut self.shape])
            .for_each(|numbers| numbers.swap(axis, self.row_axes - 1));
        true
    }

    /// The elements in each of so many parts of a line. Parts must not depend on alignment, for an
    /// operator that scans them, so all are cut at the widest vector at least. Long ones are cut where
    /// a span is likely to end.
    pub(super) fn part_length(&self, parts: usize) -> usize {
        let length = self.width().div_ceil(parts);
        match parts {
            1 => length,
            _ => length.next_multiple_of((length.next_power_of_two() / 16).max(8)),
        }
    }

    /// Two problems that are together this one, if it is too large for one launch.
    pub(super) fn halves(&self, mode: Mode) -> Option<[Self; 2]> {
        let is_large = self.rows() > MAX_LINE
            || self.rows().saturating_mul(self.width()) > 1 << 37 && self.rows() > 1;
        let is_long = mode == Mode::Pointwise && self.width() > MAX_LINE;
        let axis = if is_long {
            self.row_axes
        } else {
            (0..self.row_axes)
                .filter(|_| is_large)
                .max_by_key(|&axis| self.shape[axis])?
        };
        let (extent, half) = (self.shape[axis], self.shape[axis].next_power_of_two() / 2);
        Some([0..half, half..extent].map(|range| {
            let mut shape = self.shape.clone();
            shape[axis] = range.len();
            let slots = self
                .slots
                .iter()
                .map(|slot| {
                    slot.as_ref()
                        .map(|operand| operand.slice(axis, range.clone()))
                })
                .collect();
            Self {
                shape,
                slots,
                ..*self
            }
        }))
    }
}
