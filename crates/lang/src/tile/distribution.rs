//! Distributions: which warp, lane and register holds each element of a tile.

use std::fmt;

use crate::{Fragments, Val, WARP, block_size, lane_index, trace, warp_index};

/// What changes from one step of a distribution's axis to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dim {
    /// The row.
    Rows,
    /// The column.
    Columns,
    /// Nothing: the threads along the axis hold copies.
    Copies,
}

/// What counts along an axis of a distribution.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Holder {
    Warp,
    Lane,
    Register,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Axis {
    pub(crate) holder: Holder,
    pub(crate) dim: Dim,
    pub(crate) extent: u32,
    /// How far each step moves along `dim`.
    step: u32,
}

/// Which warp, lane and register holds each element of a tile.
///
/// It is built from one element outward. Each call repeats all that came before, down the rows or
/// along the columns, over more registers, lanes or warps; so earlier axes are the faster ones.
/// Lanes that it leaves over hold copies.
///
/// ```
/// use warploom_lang::{Dim::*, Distribution};
///
/// // The accumulator of `mma.sync.m16n8k16`.
/// let fragment = Distribution::new().registers(Columns, 2).lanes(Columns, 4).lanes(Rows, 8).registers(Rows, 2);
/// assert_eq!(fragment.shape(), [16, 8]);
/// assert_eq!(fragment.element(5, 3), [9, 3]);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Distribution {
    axes: Vec<Axis>,
    /// Whether each lane has a tile of its own.
    is_per_thread: bool,
}

const fn gcd(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl Distribution {
    /// One element, in one register of every lane.
    pub fn new() -> Self {
        Self::default()
    }

    #[track_caller]
    fn repeat(mut self, holder: Holder, dim: Dim, extent: u32) -> Self {
        let (name, limit) = match holder {
            Holder::Warp => ("warps", 32),
            Holder::Lane => ("lanes", WARP),
            Holder::Register => ("elements in a thread", 4096),
        };
        let total = self.count(holder).saturating_mul(extent);
        let is_possible =
            (1..=limit).contains(&total) && (holder != Holder::Lane || total.is_power_of_two());
        if trace::check(is_possible, || {
            format!("a distribution cannot have {total} {name}")
        }) && extent > 1
        {
            let step = if dim == Dim::Copies {
                0
            } else {
                self.shape()[dim as usize]
            };
            self.axes.push(Axis {
                holder,
                dim,
                extent,
                step,
            });
        }
        self
    }

    /// Repeats it over `count` times as many registers.
    #[track_caller]
    pub fn registers(self, dim: Dim, count: u32) -> Self {
        self.repeat(
            Holder::Register,
            dim,
            if dim == Dim::Copies { 1 } else { count },
        )
    }

    /// Repeats it over `count` times as many lanes.
    #[track_caller]
    pub fn lanes(self, dim: Dim, count: u32) -> Self {
        self.repeat(Holder::Lane, dim, count)
    }

    /// Repeats it over `count` times as many warps. A block with more warps has a tile in each such
    /// group.
    #[track_caller]
    pub fn warps(self, dim: Dim, count: u32) -> Self {
        self.repeat(Holder::Warp, dim, count)
    }

    /// Repeats it over registers, first along the columns, until it has this shape.
    #[track_caller]
    pub fn fill(self, shape: [u32; 2]) -> Self {
        let (_line, own) = (trace::line(), self.shape());
        let divides = shape
            .iter()
            .zip(own)
            .all(|(&side, own)| side > 0 && side.is_multiple_of(own));
        if !trace::check(divides, || {
            format!("a tile of {shape:?} cannot be made of pieces of {own:?}")
        }) {
            return self;
        }
        self.registers(Dim::Columns, shape[1] / own[1])
            .registers(Dim::Rows, shape[0] / own[0])
    }

    /// A tile over `threads`, in whole warps, that suits row-major memory: each thread has up to
    /// `vector` neighbours along a row, and the next thread those that follow.
    #[track_caller]
    pub fn coalesced(shape: [u32; 2], threads: u32, vector: u32) -> Self {
        let _line = trace::line();
        trace::check(threads.is_multiple_of(WARP), || {
            format!("{threads} threads are not whole warps")
        });
        let mut distribution = Self::new().registers(Dim::Columns, gcd(shape[1], vector));
        for (holder, mut left) in [(Holder::Lane, WARP), (Holder::Warp, threads / WARP)] {
            for dim in [Dim::Columns, Dim::Rows] {
                let count = gcd(
                    shape[dim as usize] / distribution.shape()[dim as usize],
                    left,
                )
                .max(1);
                (distribution, left) = (distribution.repeat(holder, dim, count), left / count);
            }
            distribution = distribution.repeat(holder, Dim::Copies, left);
        }
        distribution.fill(shape)
    }

    /// A tile of its own in each thread, row by row. Each loads and stores all of its tile, through a
    /// window whose origin is its own too.
    #[track_caller]
    pub fn per_thread(shape: [u32; 2]) -> Self {
        let element = Self {
            is_per_thread: true,
            ..Self::new()
        };
        element.fill(shape)
    }

    /// An 8×8 matrix as tensor cores hold it: four lanes to a row, with two neighbours each.
    pub(crate) fn matrix() -> Self {
        Self::new()
            .registers(Dim::Columns, 2)
            .lanes(Dim::Columns, 4)
            .lanes(Dim::Rows, 8)
    }

    /// A warp's [accumulator](Fragments::accumulator), or its 16-bit A operand. On gfx942 this and the
    /// next two span a wave of two warps.
    #[track_caller]
    pub fn warp_fragment(shape: [u32; 2]) -> Self {
        Fragments::current().accumulator(shape)
    }

    /// A warp's [16-bit B operand](Fragments::b), K by N.
    #[track_caller]
    pub fn warp_fragment_b(shape: [u32; 2]) -> Self {
        Fragments::current().b(shape)
    }

    /// A warp's [A operand of any type](Fragments::operand), in which each lane has `run` neighbours
    /// along K.
    #[track_caller]
    pub fn warp_operand(shape: [u32; 2], run: u32) -> Self {
        Fragments::current().operand(shape, run)
    }

    /// Whether each thread's first element is where it is in `other`.
    pub(crate) fn has_threads_of(&self, other: &Self) -> bool {
        let is_placed = |thread| self.element(thread, 0) == other.element(thread, 0);
        self.threads() == other.threads() && (0..self.threads()).all(is_placed)
    }

    /// The same elements, with the last axis counting fastest.
    pub(crate) fn last_axis_first(mut self) -> Self {
        self.axes.rotate_right(1);
        self
    }

    /// That of a single column, made so many columns wide within each thread.
    pub(crate) fn widened(mut self, columns: u32) -> Self {
        let row = Self::new().registers(Dim::Columns, columns);
        self.axes.splice(..0, row.axes);
        self
    }

    /// One warpgroup's accumulator, or its 16-bit A operand, for `wgmma`.
    #[track_caller]
    pub fn warpgroup_fragment(shape: [u32; 2]) -> Self {
        Self::matrix()
            .registers(Dim::Rows, 2)
            .warps(Dim::Rows, 4)
            .fill(shape)
    }

    /// A warpgroup's A in which each thread has `run` neighbours along K: four, for 8-bit factors.
    #[track_caller]
    pub fn warpgroup_operand(shape: [u32; 2], run: u32) -> Self {
        let of_warp = Fragments::MMA_SYNC.operand([16, 4 * run], run);
        of_warp.warps(Dim::Rows, 4).fill(shape)
    }

    /// The transpose.
    pub fn t(&self) -> Self {
        let flip = |dim| match dim {
            Dim::Rows => Dim::Columns,
            Dim::Columns => Dim::Rows,
            Dim::Copies => Dim::Copies,
        };
        Self {
            axes: self
                .axes
                .iter()
                .map(|&axis| Axis {
                    dim: flip(axis.dim),
                    ..axis
                })
                .collect(),
            ..*self
        }
    }

    /// That of one row or column, each element of which is in all the threads that hold its line
    /// along `dim`.
    pub fn reduced(&self, dim: Dim) -> Self {
        let reduce = |&axis: &Axis| match axis.holder {
            _ if axis.dim != dim => Some(axis),
            Holder::Register => None,
            _ => Some(Axis {
                dim: Dim::Copies,
                step: 0,
                ..axis
            }),
        };
        Self {
            axes: self.axes.iter().filter_map(reduce).collect(),
            ..*self
        }
    }

    /// That of a piece of this shape, if every thread holds as much of each such piece.
    pub(crate) fn piece(&self, shape: [u32; 2]) -> Option<Self> {
        let mut piece = Self {
            axes: Vec::new(),
            ..*self
        };
        for axis in &self.axes {
            let room = if axis.dim == Dim::Copies {
                axis.extent
            } else {
                shape[axis.dim as usize] / axis.step
            };
            let extent = axis.extent.min(room.max(1));
            if extent < axis.extent && axis.holder != Holder::Register {
                return None;
            }
            piece
                .axes
                .extend((extent > 1).then_some(Axis { extent, ..*axis }));
        }
        (piece.shape() == shape).then_some(piece)
    }

    /// That of one warp's elements, and their origin, if they are a rectangle that no other warp
    /// has.
    pub(crate) fn of_warp(&self) -> Option<(Self, [Val<u32>; 2])> {
        let (warps, own): (Vec<_>, Vec<_>) = self
            .axes
            .iter()
            .partition(|axis| axis.holder == Holder::Warp);
        let own = Self { axes: own, ..*self };
        let is_outside =
            |axis: &Axis| axis.dim != Dim::Copies && axis.step >= own.shape()[axis.dim as usize];
        let is_dense = own
            .axes
            .iter()
            .all(|axis| axis.dim == Dim::Copies || axis.step < own.shape()[axis.dim as usize]);
        (is_dense && warps.iter().all(is_outside))
            .then(|| (own, self.offset(Holder::Warp, warp_index())))
    }

    /// Its rows and columns.
    pub fn shape(&self) -> [u32; 2] {
        [Dim::Rows, Dim::Columns].map(|dim| {
            self.axes
                .iter()
                .filter(|axis| axis.dim == dim)
                .map(|axis| axis.extent)
                .product()
        })
    }

    /// The threads that hold one tile.
    pub fn threads(&self) -> u32 {
        WARP * self.count(Holder::Warp)
    }

    /// The elements that each thread holds.
    pub fn elements_per_thread(&self) -> u32 {
        self.count(Holder::Register)
    }

    /// Whether several threads hold the same element.
    pub fn has_copies(&self) -> bool {
        let [rows, columns] = self.shape();
        !self.is_per_thread && rows * columns < self.threads() * self.elements_per_thread()
    }

    /// The row and column of what a thread holds in a register.
    pub fn element(&self, thread: u32, register: u32) -> [u32; 2] {
        let places = [
            (Holder::Warp, thread / WARP),
            (Holder::Lane, thread % WARP),
            (Holder::Register, register),
        ];
        let mut element = [0; 2];
        for (holder, index) in places {
            for (unit, axis) in self
                .axes_of(holder)
                .filter(|(_, axis)| axis.dim != Dim::Copies)
            {
                element[axis.dim as usize] += index / unit % axis.extent * axis.step;
            }
        }
        element
    }

    /// The thread and the register that hold an element. Of threads with copies it is the first.
    pub fn holder_of(&self, element: [Val<u32>; 2]) -> [Val<u32>; 2] {
        let [warp, lane, register] = [Holder::Warp, Holder::Lane, Holder::Register].map(|holder| {
            let axes = self
                .axes_of(holder)
                .filter(|(_, axis)| axis.dim != Dim::Copies);
            axes.fold(Val::from(0), |index, (unit, axis)| {
                index + element[axis.dim as usize] / axis.step % axis.extent * unit
            })
        });
        [warp * WARP + lane, register]
    }

    /// The register that holds an element.
    pub(crate) fn register_of(&self, element: [u32; 2]) -> u32 {
        let axes = self.axes_of(Holder::Register);
        axes.map(|(unit, axis)| element[axis.dim as usize] / axis.step % axis.extent * unit)
            .sum()
    }

    fn count(&self, holder: Holder) -> u32 {
        self.axes_of(holder).map(|(_, axis)| axis.extent).product()
    }

    /// The axes that `holder` counts along, fastest first, each with the amount of its index that
    /// makes a step.
    pub(crate) fn axes_of(&self, holder: Holder) -> impl Iterator<Item = (u32, Axis)> {
        let axes = self.axes.iter().filter(move |axis| axis.holder == holder);
        axes.scan(1, |unit, &axis| {
            Some((std::mem::replace(unit, *unit * axis.extent), axis))
        })
    }

    /// How far the warp, lane or register of this index is from the first.
    fn offset(&self, holder: Holder, index: Val<u32>) -> [Val<u32>; 2] {
        [Dim::Rows, Dim::Columns].map(|dim| {
            let axes = self.axes_of(holder).filter(|(_, axis)| axis.dim == dim);
            axes.fold(0.into(), |sum, (unit, axis)| {
                sum + index / unit % axis.extent * axis.step
            })
        })
    }

    /// Where each register's element is, from the thread's first.
    pub(crate) fn register_offsets(&self) -> Vec<[u32; 2]> {
        (0..self.elements_per_thread())
            .map(|register| self.element(0, register))
            .collect()
    }

    /// Whether its lanes and first register axis hold 8×8 matrices as tensor cores do.
    pub(crate) fn is_made_of_matrices(&self) -> bool {
        self.axes.starts_with(&Self::matrix().axes)
    }

    /// Where this warp's first element is.
    pub(crate) fn warp_offset(&self) -> [Val<u32>; 2] {
        let (threads, block) = (self.threads(), block_size());
        trace::check(threads <= block, || {
            format!("a tile over {threads} threads does not fit a block of {block}")
        });
        self.offset(Holder::Warp, warp_index())
    }

    /// The coordinates of the element in each of this thread's registers.
    pub(crate) fn coordinates(&self) -> Vec<[Val<u32>; 2]> {
        let (warp, lane) = (self.warp_offset(), self.offset(Holder::Lane, lane_index()));
        self.register_offsets()
            .into_iter()
            .map(|offset| [0, 1].map(|dim| warp[dim] + lane[dim] + offset[dim]))
            .collect()
    }

    /// Whether no earlier thread of the tile holds the same elements.
    pub(crate) fn is_first_holder(&self) -> Val<bool> {
        let mut is_first = lane_index().lt(self.count(Holder::Lane)) | self.is_per_thread;
        for (holder, index) in [(Holder::Lane, lane_index()), (Holder::Warp, warp_index())] {
            for (unit, axis) in self
                .axes_of(holder)
                .filter(|(_, axis)| axis.dim == Dim::Copies)
            {
                is_first = is_first & (index / unit % axis.extent).eq(0);
            }
        }
        is_first
    }
}

/// Its shape, and its axes from the fastest.
impl fmt::Display for Distribution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [rows, columns] = self.shape();
        let axes = self.axes.iter().map(|axis| {
            format!("{} {:?}s of {:?}", axis.extent, axis.holder, axis.dim).to_lowercase()
        });
        write!(
            f,
            "{rows}×{columns} [{}]",
            axes.collect::<Vec<_>>().join(", ")
        )
    }
}
