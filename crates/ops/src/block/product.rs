//! A block's tile of a matrix product, over a range of K.

use warploom_runtime::lang::{
    Accumulator, Element, Factor, Filling, Order, Peers, Ring, Stage, Staged, Val, Vars, Window,
    device, mma_wait, require, when,
};

use super::{KBlock, Loader, MainLoop, MmaBlock};

/// Up to so many stages of `cp.async` are for a short K, whose rows share cache lines, so their
/// loads go through L1.
const MAX_CACHED_STAGES: u32 = 3;

/// Some K blocks: all of a product's, or those of one split-K slice.
#[derive(Clone, Copy, Debug)]
pub struct KRange {
    /// The first.
    pub first: Val<u32>,
    /// How many. With none, a `run` gives zeros, and [`BlockProduct::mma`] must not be called.
    pub count: Val<u32>,
}

impl KRange {
    /// So many from the start.
    pub fn first(count: Val<u32>) -> Self {
        Self {
            first: 0.into(),
            count,
        }
    }

    /// One of so many `slices` of it. The first slices take one more each of the K blocks that are
    /// left over. The host must know both counts.
    pub fn slice(self, index: Val<u32>, slices: Val<u32>) -> Self {
        if slices.constant() == Some(1) {
            return self;
        }
        require(
            slices.le(self.count),
            "{} K blocks cannot be split into {} slices",
            &[&self.count, &slices],
        );
        let each = self.count / slices;
        let left_over = self.count % slices;
        Self {
            first: self.first + index * each + index.min(left_over),
            count: each + index.lt(left_over).cast::<u32>(),
        }
    }
}

/// Which tile of which product.
#[derive(Clone, Copy, Debug)]
pub struct ProductTile {
    /// Its batch, for the [`Loader`].
    pub batch: Val<u32>,
    /// Its first row and column.
    pub origin: [Val<u32>; 2],
}

impl ProductTile {
    /// One of the first batch.
    pub fn at(origin: [Val<u32>; 2]) -> Self {
        Self {
            batch: 0.into(),
            origin,
        }
    }
}

/// The tiles of A and B in each stage of a ring, and the loops that load and multiply them.
///
/// [`Self::run`] is the whole of it. A kernel that orders its producer and its consumers itself has
/// the two halves, [`Self::load`] and [`Self::mma`].
#[doc(alias = "CollectiveMma")]
#[derive(Clone, Copy)]
pub struct BlockProduct<'a, A: Factor, B = A> {
    block: &'a MmaBlock,
    ring: &'a Ring,
    tile: [u32; 3],
    loader: &'a dyn Loader<A, B>,
    main_loop: &'a dyn MainLoop<A, B>,
    a: Staged<A>,
    b: Staged<B>,
    multicast: [Peers; 2],
    /// For a gated product, the columns of each half of B.
    gate_columns: Option<Val<u32>>,
}

/// Some columns of B in global memory, and their place in a stage.
type Strip<B> = (Window<B>, Staged<B>);
/// Some columns of an accumulator, and where their K block is from.
type Sums<A> = (Accumulator<<A as Factor>::Sum>, KBlock);

impl<'a, A: Factor, B: Element> BlockProduct<'a, A, B> {
    /// Reserves tiles of this M, N and K in each stage of one of the block's rings.
    #[track_caller]
    pub fn new(
        block: &'a MmaBlock,
        ring: &'a Ring,
        tile: [u32; 3],
        loader: &'a dyn Loader<A, B>,
        main_loop: &'a dyn MainLoop<A, B>,
    ) -> Self {
        Self::reserved_by(block, ring, tile, loader, main_loop, |[a, b]| {
            (ring.tile(a.0, a.1), ring.tile(b.0, b.1))
        })
    }

    /// The same with tiles that `reserve` makes, from the shape and the order of each. An element of
    /// B may hold several weights.
    pub fn reserved_by(
        block: &'a MmaBlock,
        ring: &'a Ring,
        tile: [u32; 3],
        loader: &'a dyn Loader<A, B>,
        main_loop: &'a dyn MainLoop<A, B>,
        reserve: impl FnOnce([([u32; 2], Order); 2]) -> (Staged<A>, Staged<B>),
    ) -> Self {
        let [m, n, k] = tile;
        let [a_order, b_order] = loader.orders();
        let (a, b) = reserve([([m, k], a_order), ([k / main_loop.packing(), n], b_order)]);
        Self {
            block,
            ring,
            tile,
            loader,
            main_loop,
            a,
            b,
            multicast: [Peers::alone(); 2],
            gate_columns: None,
        }
    }

    /// The product of other matrices, which lie in the same orders, in the same shared memory.
    #[must_use]
    pub fn of(self, loader: &'a dyn Loader<A, B>) -> Self {
        Self { loader, ..self }
    }

    /// Has a producer load only its share of A, and of B, for all these peers.
    #[must_use]
    pub fn multicast(self, multicast: [Peers; 2]) -> Self {
        Self { multicast, ..self }
    }

    /// For a gated epilogue such as SwiGLU, whose B has two halves of so many `columns`. Each
    /// accumulator then has a strip from each half, side by side, so that a thread holds both sums of
    /// its output elements.
    #[must_use]
    pub fn gated(self, columns: Val<u32>) -> Self {
        Self {
            gate_columns: Some(columns),
            ..self
        }
    }

    /// All the K blocks of a tile.
    pub fn all_of_k(&self, tile: ProductTile) -> KRange {
        KRange::first(self.loader.k_blocks(tile.batch, self.tile[2]))
    }

    /// Multiplies a tile, within [`MmaBlock::run`]. The threads that multiplied then run `finish`, with
    /// their accumulator and the row and column at which it starts.
    pub fn run(
        &self,
        tile: ProductTile,
        k_range: KRange,
        finish: impl FnOnce(&Accumulator<A::Sum>, [Val<u32>; 2]),
    ) {
        self.block.wait_for_readers();
        if self.block.is_specialized() {
            self.block.produce(|| self.load(tile, k_range));
        }
        self.block.consume(|| {
            let acc = self.accumulator();
            when(k_range.count.gt(0), || {
                self.mma(&acc, tile, k_range);
                self.mma_tail();
            });
            finish(&acc, self.origin(tile));
        });
    }

    /// The producer's half: it loads each K block as soon as a stage is empty.
    #[device]
    pub fn load(&self, tile: ProductTile, k_range: KRange) {
        for index in 0..k_range.count {
            self.ring
                .produce(|stage| self.copy(stage, tile, k_range.first + index));
        }
    }

    /// The consumers' half, into a new [accumulator](Self::accumulator). In a portable block it
    /// loads too. The last MMA may be in flight until [`Self::mma_tail`].
    #[device]
    pub fn mma(&self, acc: &Accumulator<A::Sum>, tile: ProductTile, k_range: KRange) {
        let Self { block, ring, .. } = self;
        let KRange { first, count } = k_range;
        let next = Vars::new(self.fetch(&self.strips(acc, tile, first)));
        let accumulate = |stage, index: Val<u32>| {
            next.set(self.multiply(stage, &self.strips(acc, tile, first + index), &next.get()));
        };
        if !block.is_specialized() {
            let is_cached = ring.stages() <= MAX_CACHED_STAGES;
            let load =
                |index, stage: &Filling| self.copy(&stage.cached(is_cached), tile, first + index);
            for (index, stage) in block.mainloop(ring, count, &load) {
                accumulate(stage, index);
            }
        } else if self.is_asynchronous() {
            // Peel the first K block, so that its `wgmma` overwrites the accumulator and no zeroing
            // is needed.
            let mut peeled = self.strips(acc, tile, first);
            peeled
                .iter_mut()
                .for_each(|(_, k_block)| k_block.is_first = true);
            next.set(self.multiply(ring.acquire(), &peeled, &next.get()));
            // One `wgmma` stays in flight, so each stage is released one K block late.
            for index in 1..count {
                accumulate(ring.acquire(), index);
                mma_wait(1);
                ring.release();
            }
        } else {
            for index in 0..count {
                accumulate(ring.acquire(), index);
                ring.release();
            }
        }
    }

    /// Waits for the last MMA, and releases its stage.
    pub fn mma_tail(&self) {
        if self.is_asynchronous() {
            mma_wait(0);
            self.ring.release();
        }
    }

    /// Whether a K block is one group of `wgmma`s, which is left in flight. FP8 promotion and
    /// closures on the operands wait for theirs.
    pub fn is_asynchronous(&self) -> bool {
        self.block.grid().is_asynchronous() && self.main_loop.is_single_mma()
    }

    /// Zeros for this warp's, or warpgroup's, part of a tile.
    pub fn accumulator(&self) -> Accumulator<A::Sum> {
        Accumulator::zeros(&self.block.grid().fragment(self.accumulator_shape()))
    }

    /// The row and column of the output at which that starts.
    pub fn origin(&self, tile: ProductTile) -> [Val<u32>; 2] {
        let [down, across] = self.block.grid().index();
        [
            tile.origin[0] + down * self.accumulator_shape()[0],
            tile.origin[1] + across * self.output_columns(),
        ]
    }

    /// Prefetches into L2 what [`Self::load`] will copy of one K block. Many requests for one cache
    /// line are slow, so only the first column of clusters prefetches A, and only the first row B.
    pub fn prefetch(
        &self,
        tile: ProductTile,
        k_block: Val<u32>,
        [is_first_row, is_first_column]: [Val<bool>; 2],
    ) {
        let (a, strips) = self.windows(tile, k_block);
        when(is_first_column, || self.a.prefetch(&a, self.multicast[0]));
        when(is_first_row, || {
            strips
                .iter()
                .for_each(|(b, place)| place.prefetch(b, self.multicast[1]))
        });
    }

    /// `acc += A · B` for one K block, from the accumulator's rows and columns of its stage.
    pub fn accumulate(
        &self,
        acc: &Accumulator<A::Sum>,
        stage: Stage,
        tile: ProductTile,
        k_block: Val<u32>,
    ) {
        let strips = self.strips(acc, tile, k_block);
        self.multiply(stage, &strips, &self.fetch(&strips));
    }

    fn accumulator_shape(&self) -> [u32; 2] {
        self.block.grid().share_of([self.tile[0], self.tile[1]])
    }

    /// How many sums go into each element of the output.
    fn gates(&self) -> u32 {
        1 + u32::from(self.gate_columns.is_some())
    }

    /// The columns of the output that an accumulator covers.
    fn output_columns(&self) -> u32 {
        self.accumulator_shape()[1] / self.gates()
    }

    /// The rows of B's tile.
    fn b_rows(&self) -> u32 {
        self.tile[2] / self.main_loop.packing()
    }

    /// The column of B that gives this gate's sums for a column of the output.
    fn b_column(&self, column: Val<u32>, gate: u32) -> Val<u32> {
        column + self.gate_columns.unwrap_or_default() * gate
    }

    /// The windows of one K block. B is one strip, unless the product is gated.
    fn windows(&self, tile: ProductTile, k_block: Val<u32>) -> (Window<A>, Vec<Strip<B>>) {
        let [row, column] = tile.origin;
        let [m, n, k] = self.tile;
        let gates = self.gates();
        let width = if gates == 1 { n } else { self.output_columns() };
        let shape = [self.b_rows(), width];
        let strip = |index: u32| {
            let column = self.b_column(column + index / gates * width, index % gates);
            (
                self.loader.b(tile.batch, column, k_block, shape),
                self.b.part([0, index * width], shape),
            )
        };
        (
            self.loader.a(tile.batch, row, k_block, [m, k]),
            (0..n / width.max(1)).map(strip).collect(),
        )
    }

    /// Starts the copies of one K block into a stage.
    fn copy(&self, stage: &Filling, tile: ProductTile, k_block: Val<u32>) {
        let (a, strips) = self.windows(tile, k_block);
        stage.multicast(&a, &self.a, self.multicast[0]);
        strips
            .iter()
            .for_each(|(b, place)| stage.multicast(b, place, self.multicast[1]));
    }

    /// The sums that the main loop takes at a time, each with where its K block is from. One that looks
    /// up scales must know where in B its columns are, so it takes one gate's strip.
    fn strips(
        &self,
        acc: &Accumulator<A::Sum>,
        tile: ProductTile,
        index: Val<u32>,
    ) -> Vec<Sums<A>> {
        let [rows, columns] = acc.distribution().shape();
        let [row, column] = self.origin(tile);
        let width = match self.main_loop.is_single_mma() {
            true => columns,
            false => self.output_columns().min(columns),
        };
        let strip = |gate| {
            let k_block = KBlock {
                batch: tile.batch,
                origin: [row, self.b_column(column, gate)],
                index,
                is_first: false,
            };
            (acc.piece([0, gate * width], [rows, width]), k_block)
        };
        (0..columns / width.max(1)).map(strip).collect()
    }

    fn fetch(&self, strips: &[Sums<A>]) -> Vec<Vec<Val<f32>>> {
        let fetch = |(sums, k_block): &Sums<A>| self.main_loop.fetch(sums.distribution(), *k_block);
        strips.iter().map(fetch).collect()
    }

    /// Gives what the main loop has fetched for the next K block.
    fn multiply(
        &self,
        stage: Stage,
        strips: &[Sums<A>],
        fetched: &[Vec<Val<f32>>],
    ) -> Vec<Vec<Val<f32>>> {
        let [down, across] = self.block.grid().index();
        let of_strip = |(gate, ((sums, k_block), fetched)): (u32, (&Sums<A>, &Vec<_>))| {
            let [rows, width] = sums.distribution().shape();
            let column = across * (strips.len() as u32 * width) + gate * width;
            let a = stage
                .tile(&self.a)
                .part((down * rows, 0), [rows, self.tile[2]]);
            let b = stage
                .tile(&self.b)
                .part((0, column), [self.b_rows(), width]);
            self.main_loop
                .multiply_fetched(sums, (&a, &b), *k_block, fetched)
        };
        (0..)
            .zip(strips.iter().zip(fetched))
            .map(of_strip)
            .collect()
    }
}
