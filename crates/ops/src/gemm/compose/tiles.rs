//! The scheduler: the tiles of each batch, of each part of K, or of each group of rows, as one list.

use warploom_runtime::lang::{DeviceIterator, In, MAX_EXTENT, Schedule, Tiling, Val, require, when};

use crate::gemm::Config;

/// The tiles of a [`Product`](super::Product)'s output.
#[derive(Clone, Debug)]
#[must_use]
pub struct Tiles {
    batches: Val<u32>,
    pub(super) shape: [Val<u32>; 2],
    pub(super) parts: Val<u32>,
    groups: Option<In<u32, 2>>,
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
    /// The row at which its group ends.
    pub end: Option<Val<u32>>,
}

/// The tiles that fall to this block.
#[derive(Clone, Copy)]
pub(super) struct Dealt<'a> {
    tiles: &'a Tiles,
    /// Over a matrix with one row for each row of tiles.
    pub(super) schedule: Schedule,
    /// The rows of a tile, and the tiles down a cluster.
    height: u32,
    cluster: u32,
}

impl Tiles {
    /// Those of so many outputs of one shape.
    pub fn new(batches: Val<u32>, shape: [Val<u32>; 2]) -> Self {
        Self { batches, shape, parts: 1.into(), groups: None }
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

    /// The column of B whose sums go with this one of the output.
    pub(super) fn column(&self, column: Val<u32>, gate: u32) -> Val<u32> {
        column + self.shape[1] * gate
    }

    /// Sets the grid, for tiles of the output that have so many columns.
    pub(super) fn deal(&self, config: Config, columns: u32) -> Dealt<'_> {
        let (height, cluster) = (config.tile[0], config.specialized().map(|(_, cluster)| cluster));
        let tiling = Tiling {
            tile: [1, columns],
            cluster: cluster.unwrap_or([1; 2]),
            band: config.band,
            persistent: cluster.is_some(),
        };
        let counts = match &self.groups {
            Some(table) => vec![table.shape()[0]],
            None => vec![self.batches, self.parts, self.shape[0].div_ceil(height * tiling.cluster[0])],
        };
        let limit = u64::from(MAX_EXTENT);
        let times = |product: Val<u64>, count: Val<u32>| product.min(limit + 1) * count.cast::<u64>();
        let rows = counts.into_iter().fold(u64::from(tiling.cluster[0]).into(), times);
        require(rows.le(limit), "the output has more than {} rows of tiles", &[&limit]);
        let schedule = Schedule::new([rows.min(limit).cast(), self.shape[1]], tiling);
        Dealt { tiles: self, schedule, height, cluster: tiling.cluster[0] }
    }
}

impl Dealt<'_> {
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
        let Self { tiles: &Tiles { batches, shape, parts, ref groups }, height, cluster, .. } = self;
        // The bound and the condition change nothing, but spare each access its checks.
        let last = MAX_EXTENT / height - 1;
        let visit = |work: Work| when(work.batch.lt(batches), || body(work));
        match groups {
            None => self.schedule.for_each(|[row, column]| {
                let each = shape[0].div_ceil(height * cluster).max(1) * cluster;
                let origin = [(row % each).min(last) * height, column];
                visit(Work { batch: row / each / parts, part: row / each % parts, origin, end: None });
            }),
            Some(table) => self.schedule.with_rows(table.load((0, 3)) * cluster).for_each(|[row, column]| {
                let [batch, first, end] = table.load_vector((row / cluster, 0)).0;
                let origin = [(first + row % cluster * height).min(last * height), column];
                visit(Work { batch, part: 0.into(), origin, end: Some(end) });
            }),
        }
    }
}
