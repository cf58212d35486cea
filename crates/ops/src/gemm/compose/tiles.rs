//! The scheduler: the tiles of each batch, of each part of K, or of each group of rows, as one list.

use warploom_runtime::lang::{
    DeviceIterator, In, MAX_EXTENT, Schedule, Tiling, Val, fail, require, resident_blocks, when,
};

use crate::gemm::Config;

/// The tiles of a [`Product`](super::Product)'s output.
#[derive(Clone, Debug)]
#[must_use]
pub struct Tiles {
    batches: Val<u32>,
    pub(super) shape: [Val<u32>; 2],
    pub(super) parts: Val<u32>,
    groups: Option<In<u32, 2>>,
    units: [Option<u32>; 2],
}

/// A block's tile of the output.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    /// Its batch, or its group.
    pub batch: Val<u32>,
    /// Its part of K.
    pub part: Val<u32>,
    /// Its first row and column.
    pub origin: [Val<u32>; 2],
    /// The row of the output at which it ends early: with its group, or where it is elastic.
    pub end: Option<Val<u32>>,
    /// Along each axis on which it may overlap other tiles.
    limits: [Option<Limit>; 2],
}

impl Work {
    /// One with all of K, and no end but the output's.
    pub(in crate::gemm) fn at(batch: Val<u32>, origin: [Val<u32>; 2]) -> Self {
        Self { batch, part: 0.into(), origin, end: None, limits: [None; 2] }
    }

    /// The origin of a piece, or a place outside the output if the piece is another tile's to store.
    pub(super) fn unless_shared(&self, origin: [Val<u32>; 2]) -> [Val<u32>; 2] {
        let moved = |at: Val<u32>, Limit { own, outside }| at.lt(own).select(at, outside);
        [0, 1].map(|dim| self.limits[dim].into_iter().fold(origin[dim], moved))
    }
}

/// Along one axis: where a tile's own part ends, and the next tile starts, and a place past all tiles.
#[derive(Clone, Copy, Debug)]
struct Limit {
    own: Val<u32>,
    outside: Val<u32>,
}

/// How one axis of the output is cut.
///
/// TMA is much slower outside a matrix than inside. So the tiles are laid back from the end, and the first ones, for which
/// too little is left, overlap their neighbours.
#[derive(Clone, Copy)]
struct Cut {
    /// The tiles, in whole clusters.
    count: Val<u32>,
    /// What their origins are multiples of.
    unit: u32,
    /// In units: the axis, the side of a tile, and how much longer all are than the axis, if they can be.
    units: Val<u32>,
    side: Val<u32>,
    excess: Option<Val<u32>>,
    /// The furthest origin, in units, whose tile has coordinates that do not wrap.
    last: u32,
}

impl Cut {
    /// Into tiles of this `side`, which is a multiple of `unit` and no more than `most`.
    fn new(extent: Val<u32>, side: Val<u32>, [unit, most]: [u32; 2], cluster: u32) -> Self {
        let (units, side) = (extent.min(MAX_EXTENT).div_ceil(unit), (side / unit).max(1));
        let count = units.div_ceil(side * cluster) * cluster;
        let excess = (unit < most * cluster).then(|| count * side - units);
        Self { count, unit, units, side, excess, last: (MAX_EXTENT - most) / unit }
    }

    /// Where a tile starts, and the limit of what it stores.
    fn place(&self, index: Val<u32>) -> (Val<u32>, Option<Limit>) {
        let excess = self.excess.unwrap_or_default();
        let at = |index: Val<u32>| (index * self.side).max(excess) - excess;
        let limit = Limit { own: at(index + 1) * self.unit, outside: self.units * self.unit };
        // The bound changes nothing, but spares each access its checks.
        (at(index).min(self.last) * self.unit, self.excess.map(|_| limit))
    }
}

/// The tiles that fall to this block.
#[derive(Clone, Copy)]
pub(super) struct Dealt<'a> {
    tiles: &'a Tiles,
    /// Over a matrix with an element for each tile.
    pub(super) schedule: Schedule,
    cuts: [Cut; 2],
    config: Config,
}

impl Tiles {
    /// Those of so many outputs of one shape.
    pub fn new(batches: Val<u32>, shape: [Val<u32>; 2]) -> Self {
        // Even the last tile then ends within the coordinates that a view has.
        let limit = MAX_EXTENT - 1024;
        require(
            shape[0].max(shape[1]).le(limit),
            "an output of {} by {} has a side past {}",
            &[&shape[0], &shape[1], &limit],
        );
        Self { batches, shape, parts: 1.into(), groups: None, units: [None; 2] }
    }

    /// Has each tile once for each of so many parts of K, which are no more than its steps. The destination must keep
    /// their sums apart, for [`Destination::sum_parts`](super::Destination::sum_parts).
    pub fn split(self, parts: Val<u32>) -> Self {
        Self { parts: parts.max(1), ..self }
    }

    /// Makes the batches groups of one output's rows. Each row of the table is for a cluster's height: its group, its
    /// first row, its group's end, and how many of the table's rows count.
    pub fn grouped(self, table: In<u32, 2>) -> Self {
        Self { groups: Some(table), ..self }
    }

    /// Lets the tiles for Hopper start at multiples of so many rows, or columns, and so stay inside the matrices. Each must
    /// be that of the destination's pieces.
    pub(in crate::gemm) fn starting_at(self, units: [Option<u32>; 2]) -> Self {
        Self { units, ..self }
    }

    /// The column of B whose sums go with this one of the output.
    pub(super) fn column(&self, column: Val<u32>, gate: u32) -> Val<u32> {
        column + self.shape[1] * gate
    }

    /// Sets the grid, for tiles of the output that have so many columns. Elastic ones have fewer, in multiples of `stretch`.
    pub(super) fn deal(&self, config: Config, columns: u32, stretch: Option<u32>) -> Dealt<'_> {
        let (sides, cluster, persistent) =
            ([config.tile[0], columns], config.cluster(), config.specialized().is_some());
        let cut = |dim: usize| {
            let unit = self.units[dim].filter(|_| persistent).unwrap_or(sides[dim]);
            Cut::new(self.shape[dim], sides[dim].into(), [unit, sides[dim]], cluster[dim])
        };
        if stretch.is_some() && self.groups.is_some() {
            fail("elastic tiles cannot have groups");
        }
        let counts = match &self.groups {
            Some(table) => [table.shape()[0], cluster[0].into(), 1.into()],
            None => [self.batches, self.parts, cut(0).count],
        };
        let limit = u64::from(MAX_EXTENT);
        let times = |product: Val<u64>, count: Val<u32>| product.min(limit + 1) * count.cast::<u64>();
        let rows = counts.into_iter().fold(1.into(), times);
        require(rows.le(limit), "the output has more than {} rows of tiles", &[&limit]);
        let rows = rows.min(limit).cast::<u32>();

        let across = stretch.map_or(cut(1), |unit| {
            // With the fewest tiles some blocks would sit out the last wave. Narrower tiles give them work.
            let (fewest, each, resident) = (cut(1).count, rows.max(1), resident_blocks().max(1));
            let idle = resident - 1 - (each * fewest - 1) % resident;
            let count = (fewest + idle / each / cluster[1] * cluster[1]).max(1);
            let side = self.shape[1].div_ceil(count).div_ceil(unit).clamp(1, columns / unit) * unit;
            Cut::new(self.shape[1], side, [8, columns], cluster[1])
        });
        let tiling = Tiling { tile: [1; 2], cluster, band: config.band, persistent };
        Dealt { tiles: self, schedule: Schedule::new([rows, across.count], tiling), cuts: [cut(0), across], config }
    }
}

impl Dealt<'_> {
    /// The rows and columns of the output that a tile has.
    pub(super) fn sides(&self) -> [Val<u32>; 2] {
        self.cuts.map(|cut| cut.side * cut.unit)
    }

    /// Every `teams`th of them, from that of this `team`.
    pub(super) fn share(self, team: Val<u32>, teams: u32) -> Self {
        Self { schedule: self.schedule.share(team, teams), ..self }
    }

    /// The first, if it is known without reading memory.
    pub(super) fn first(self) -> Option<Self> {
        self.tiles.groups.is_none().then(|| Self { schedule: self.schedule.first(), ..self })
    }
}

impl DeviceIterator for Dealt<'_> {
    type Item = Work;

    fn for_each(self, body: impl Fn(Work)) {
        let Self { tiles: &Tiles { batches, parts, ref groups, .. }, cuts: [down, across], config, .. } = self;
        // The condition changes nothing, but spares each access its checks.
        let visit = |work: Work| when(work.batch.lt(batches), || body(work));
        let (height, cluster) = (config.tile[0], config.cluster()[0]);
        match groups {
            None => self.schedule.for_each(|[row, column]| {
                let each = down.count.max(1);
                let [(top, bottom), (left, right)] = [down.place(row % each), across.place(column)];
                // An elastic tile may end within a piece.
                let end = right.filter(|_| config.is_elastic).map(|limit| limit.own);
                let (origin, limits) = ([top, left], [bottom, right.filter(|_| !config.is_elastic)]);
                visit(Work { batch: row / each / parts, part: row / each % parts, origin, end, limits });
            }),
            Some(table) => self.schedule.with_rows(table.load((0, 3)) * cluster).for_each(|[row, column]| {
                let ([batch, first, end], (left, right)) =
                    (table.load_vector((row / cluster, 0)).0, across.place(column));
                let origin = [(first + row % cluster * height).min(down.last * down.unit), left];
                visit(Work { end: Some(end), limits: [None, right], ..Work::at(batch, origin) });
            }),
        }
    }
}
