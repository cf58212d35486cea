//! The epilogue's stores: through shared memory and TMA where there is room, and else straight from
//! the registers.

use warploom_runtime::lang::{
    Distribution, Element, ReadWrite, Staging, Tile, Window, fail, spare_shared_bytes,
};

use crate::attention::Config;

/// The rows of an accumulator that one warp has in each subtile.
const WARP_ROWS: u32 = 16;
/// The rows of one `wgmma`.
const WARPGROUP_ROWS: u32 = 64;

/// Stores accumulators as `T`, a subtile at a time.
pub(super) struct Epilogue<T> {
    staging: Option<Staging<T>>,
    subtile: [u32; 2],
}

/// The widest subtile: a power of two that divides the columns of all these accumulators.
fn widest(columns: &[u32]) -> u32 {
    columns.iter().fold(64, |width: u32, columns| {
        width.min(1 << columns.trailing_zeros())
    })
}

/// The shape of a subtile, and how many of them each warp can stage, for accumulators of these
/// columns.
fn plan_subtiles(config: Config, columns: &[u32], element_bytes: u32) -> ([u32; 2], u32) {
    let widest = widest(columns);
    if !config.is_hopper() {
        return ([WARP_ROWS, widest], 0);
    }
    let warps = 4 * config.warp_grid()[0];
    let spare_columns = spare_shared_bytes() / 1024 * 1024 / (warps * WARP_ROWS * element_bytes);
    let width = widest.min(1 << spare_columns.max(16).ilog2());
    let subtiles = columns.iter().sum::<u32>() / width * config.warp_tile()[0] / WARPGROUP_ROWS;
    (
        [WARPGROUP_ROWS, width],
        (spare_columns / width).min(subtiles),
    )
}

/// The origin of each subtile of a tile.
fn origins([rows, columns]: [u32; 2], [height, width]: [u32; 2]) -> Vec<[u32; 2]> {
    let row_of_subtiles =
        |row: u32| (0..columns / width).map(move |column| [row * height, column * width]);
    (0..rows / height).flat_map(row_of_subtiles).collect()
}

impl<T: Element> Epilogue<T> {
    /// For accumulators of these columns. It stages them in whatever shared memory the kernel has
    /// left, so it is made last.
    pub(super) fn new(config: Config, columns: &[u32]) -> Self {
        let (subtile, slots) = plan_subtiles(config, columns, size_of::<T>() as u32);
        let warps = 4 * config.warp_grid()[0];
        Self {
            staging: (slots > 0).then(|| Staging::new(warps, slots, [WARP_ROWS, subtile[1]])),
            subtile,
        }
    }

    /// For an accumulator in this distribution, with no staging.
    pub(super) fn direct(fragment: &Distribution) -> Self {
        let [rows, columns] = fragment.shape();
        Self {
            staging: None,
            subtile: [rows, widest(&[columns])],
        }
    }

    /// Stores an accumulator, with each row times its own scale.
    pub(super) fn store_row_scaled(
        &self,
        window: &Window<T, ReadWrite>,
        acc: &Tile<f32>,
        scales: &Tile<f32>,
    ) {
        self.store(window, acc, &|subtile, row| {
            (subtile * scales.piece([row, 0], [self.subtile[0], 1])).cast()
        });
    }

    /// Stores what `finish` makes of each subtile of an accumulator, given its first row.
    pub(super) fn store<S: Element>(
        &self,
        window: &Window<T, ReadWrite>,
        acc: &Tile<S>,
        finish: &dyn Fn(Tile<S>, u32) -> Tile<T>,
    ) {
        for origin in origins(acc.shape(), self.subtile) {
            let window = window.part(origin, self.subtile);
            let subtile = finish(acc.piece(origin, self.subtile), origin[0]);
            match &self.staging {
                Some(staging) => staging.store(&window, &subtile),
                None => window.store(&subtile),
            }
        }
    }
}

impl Epilogue<f32> {
    /// Adds an accumulator to a window by a TMA reduction, in no fixed order with those of other
    /// blocks.
    pub(super) fn reduce_add(&self, window: &Window<f32, ReadWrite>, acc: &Tile<f32>) {
        let Some(staging) = &self.staging else {
            return fail("there is no shared memory left to add the queries' gradients from");
        };
        for origin in origins(acc.shape(), self.subtile) {
            staging.add(
                &window.part(origin, self.subtile),
                &acc.piece(origin, self.subtile),
            );
        }
    }
}
