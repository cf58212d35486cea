//! What both kernels have in each stage: how it is filled, and which part of it an accumulator multiplies.

use warploom_runtime::lang::{
    Accumulator, Element, Factor, Filling, Peers, Pipeline, Stage, Staged, Val, Window, warp_index, when,
};

use super::{Product, Step, Work};
use crate::gemm::Config;

/// Some columns of B, and their place in a stage.
type Strip<B> = (Window<B>, Staged<B>);

pub(super) struct Stages<'a, A: Factor, B> {
    product: &'a Product<'a, A, B>,
    config: Config,
    a: Staged<A>,
    b: Staged<B>,
    /// The shape of B's tile, in its own elements.
    b_shape: [u32; 2],
    /// The columns of the output that an accumulator has. A gated one has sums for them side by side.
    width: u32,
    /// The rows and columns of the output that a tile has.
    sides: [Val<u32>; 2],
}

impl<'a, A: Factor, B: Element> Stages<'a, A, B> {
    pub(super) fn new(
        product: &'a Product<'a, A, B>,
        pipeline: &Pipeline,
        config: Config,
        sides: [Val<u32>; 2],
    ) -> Self {
        let ([m, n, k], orders) = (config.tile, product.loader.orders());
        let (b_shape, width) =
            ([k / product.main_loop.packing(), n], config.accumulator()[1] / product.destination.gates());
        let (a, b) = if config.is_elastic {
            pipeline.elastic_tiles(config.stages, [([m, k], orders[0]), (b_shape, orders[1])], sides[1])
        } else {
            (pipeline.tile([m, k], orders[0]), pipeline.tile(b_shape, orders[1]))
        };
        Self { product, config, a, b, b_shape, width, sides }
    }

    /// The windows of one step.
    fn windows(&self, Work { batch, origin: [row, column], .. }: Work, step: Val<u32>) -> (Window<A>, Vec<Strip<B>>) {
        let (Product { loader, destination, tiles, .. }, [m, n, k]) = (self.product, self.config.tile);
        let gates = destination.gates();
        let shape = [self.b_shape[0], if gates == 1 { n } else { self.width }];
        let strip = |index: u32| {
            let column = tiles.column(column + index / gates * shape[1], index % gates);
            (loader.b(batch, column, step, shape), self.b.part([0, index * shape[1]], shape))
        };
        (loader.a(batch, row, step, [m, k]), (0..n / shape[1].max(1)).map(strip).collect())
    }

    /// Starts the copies of one step. `peers` need the same A, and the same B.
    pub(super) fn fill(&self, stage: &Filling, work: Work, step: Val<u32>, peers: [Peers; 2]) {
        let (a, strips) = self.windows(work, step);
        stage.multicast(&a, &self.a, peers[0]);
        strips.iter().for_each(|(b, place)| stage.multicast(b, place, peers[1]));
    }

    /// Asks for what [`Self::fill`] will copy to be brought into L2. Many requests for one line are slow, so only the
    /// first column of tiles asks for A, and the first row for B.
    pub(super) fn prefetch(&self, work: Work, step: Val<u32>, peers: [Peers; 2]) {
        let (a, strips) = self.windows(work, step);
        let is_first = |dim: usize| work.origin[dim].lt(self.sides[dim] * self.config.cluster()[dim]);
        when(is_first(1), || self.a.prefetch(&a, peers[0]));
        when(is_first(0), || strips.iter().for_each(|(b, place)| place.prefetch(b, peers[1])));
    }

    /// This thread's accumulator's place among those of a tile, down and across.
    fn place(&self) -> [Val<u32>; 2] {
        let ([down, across], index) = (self.config.grid(), warp_index() / self.config.warps_per_accumulator());
        [index / across % down, index % across]
    }

    /// The row and column of the output at which this thread's accumulator starts.
    pub(super) fn origin(&self, work: Work) -> [Val<u32>; 2] {
        let [down, across] = self.place();
        [work.origin[0] + down * self.config.accumulator()[0], work.origin[1] + across * self.width]
    }

    /// Multiplies the accumulator's part of a stage. The first step need not add to what it held.
    pub(super) fn multiply(
        &self,
        acc: &Accumulator<A::Sum>,
        stage: Stage,
        work: Work,
        index: Val<u32>,
        is_first: bool,
    ) {
        let (main_loop, [rows, columns], [down, across]) =
            (self.product.main_loop, acc.distribution().shape(), self.place());
        let (a, [row, column]) =
            (stage.tile(&self.a).part((down * rows, 0), [rows, self.config.tile[2]]), self.origin(work));
        let width = if main_loop.is_direct() { columns } else { self.width.min(columns) };
        for gate in 0..columns / width.max(1) {
            let b = stage.tile(&self.b).part((0, across * columns + gate * width), [self.b_shape[0], width]);
            let step =
                Step { batch: work.batch, origin: [row, self.product.tiles.column(column, gate)], index, is_first };
            main_loop.step(&acc.piece([0, gate * width], [rows, width]), &a, &b, step);
        }
    }
}
