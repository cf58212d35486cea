//! A block that holds some rows while tiles of the other side stream past them, on either tier.

use warploom_runtime::lang::{
    Accumulator, Consumers, DeviceIterator, Element, Filling, NamedBarriers, Order, Pipeline, ReadWrite, Ring,
    SharedTile, Stage, Staged, Staging, Tile, Val, WARP, WARPGROUP, Window, block_coordinates, fail, mma_wait,
    overlap_launch, range, set_block, set_blocks_per_sm, spare_shared_bytes, sync_warp, warp_index, when,
};

use super::work::{Item, Work};
use super::{multiplied, stored};
use crate::attention::batch::Form;
use crate::attention::{Config, Tier};

pub(super) struct Feed {
    config: Config,
    pub(super) steps: Pipeline,
    pub(super) held: Ring,
    pub(super) turns: Turns,
}

/// Tokens of one head, in each stage of a ring.
#[derive(Clone, Copy)]
pub(super) struct Tokens<T> {
    pub(super) staged: Staged<T>,
    pub(super) shape: [u32; 2],
    columns: u32,
}

/// The steps of one tile. A loop over it has the stage of each, which is handed back at the end of its turn.
pub(super) struct Steps<'a> {
    feed: &'a Feed,
    count: Val<u32>,
    fill: &'a dyn Fn(Val<u32>, &Filling),
}

/// Warpgroups that have the tensor cores one after another, round and round.
pub(super) struct Turns {
    barriers: Option<NamedBarriers>,
    count: u32,
}

/// The way out for sums: through shared memory and TMA if there is room, and else straight from the registers.
pub(super) struct Outlet<T> {
    staging: Option<Staging<T>>,
    piece: [u32; 2],
}

impl<T: Element> Tokens<T> {
    pub(super) fn new(ring: &Ring, tokens: u32, size: usize) -> Self {
        let shape = [tokens, stored(size)];
        Self { staged: ring.tile(shape, Order::RowMajor), shape, columns: multiplied(size) }
    }

    /// So many tokens of a stage, from its `first`.
    pub(super) fn part(&self, stage: Stage, first: Val<u32>, count: u32) -> SharedTile<T> {
        stage.tile(&self.staged).part((first, 0), [count, self.columns])
    }

    pub(super) fn all(&self, stage: Stage) -> SharedTile<T> {
        self.part(stage, 0.into(), self.shape[0])
    }
}

impl Feed {
    /// This sets the block.
    pub(super) fn new(config: Config, takes_turns: bool) -> Self {
        let (steps, buffers) = match config.tier {
            Tier::Portable { warps: [down, across], .. } => {
                set_block([down * across * WARP]);
                set_blocks_per_sm(1);
                (Pipeline::new(config.stages), 1)
            }
            Tier::Hopper { warpgroups, buffers, .. } => {
                (Pipeline::specialized(config.stages, Consumers { warpgroups, teams: 1 }), buffers)
            }
        };
        let count = if config.is_hopper() && takes_turns { config.teams()[0] } else { 1 };
        let turns = Turns { barriers: (count > 1).then(|| NamedBarriers::new(count, 2 * WARPGROUP)), count };
        Self { config, held: steps.ring(buffers), steps, turns }
    }

    /// Has the producer give up all the registers that it can, if sums of so many `columns` need them, unless it has
    /// sequences to look up.
    pub(super) fn make_room(&self, form: Form, columns: u32) {
        if form.is_dense() && self.config.teams()[0] == 2 && self.config.registers_for(columns) > 176 {
            self.steps.set_producer_registers(24);
        }
    }

    /// Where the scores of this warp, or of this warpgroup, are in the block's tile.
    pub(super) fn corner(&self) -> [Val<u32>; 2] {
        let ([down, across], [rows, columns]) = (self.config.teams(), self.config.accumulator());
        let team = warp_index() / if self.config.is_hopper() { 4 } else { 1 };
        [team / across % down * rows, team % across * columns]
    }

    /// Zeros for the rows of this warp, or of this warpgroup.
    pub(super) fn accumulator(&self, columns: u32) -> Accumulator {
        let shape = [self.config.accumulator()[0], columns];
        if self.config.is_hopper() { Accumulator::for_warpgroup(shape) } else { Accumulator::for_warp(shape) }
    }

    /// Waits until at most so many products are unfinished.
    pub(super) fn wait(&self, pending: u32) {
        if self.config.is_hopper() {
            mma_wait(pending);
        }
    }

    /// Like [`Self::wait`], but only once the work before it is done. `ptxas` moves a wait up to the start of its basic
    /// block, so this one follows a loop that never runs.
    pub(super) fn wait_afterward(&self, pending: u32) {
        if self.config.is_hopper() {
            range(0, block_coordinates::<3>()[2]).for_each(|_| sync_warp());
            mma_wait(pending);
        }
    }

    /// For sums of these columns. It takes what shared memory it can use of all that is left.
    pub(super) fn outlet<T: Element>(&self, columns: &[u32]) -> Outlet<T> {
        let (size, warps) = (size_of::<T>() as u32, 4 * self.config.teams()[0]);
        let widest = columns.iter().fold(64, |width: u32, columns| width.min(1 << columns.trailing_zeros()));
        if !self.config.is_hopper() {
            return Outlet { staging: None, piece: [16, widest] };
        }
        let room = spare_shared_bytes() / 1024 * 1024 / (warps * 16 * size);
        let width = widest.min(1 << room.max(16).ilog2());
        let slots = (room / width).min(columns.iter().sum::<u32>() / width * self.config.accumulator()[0] / 64);
        Outlet { staging: (slots > 0).then(|| Staging::new(warps, slots, [16, width])), piece: [64, width] }
    }

    /// Works through the block's tiles. Each has `count` steps; `hold` loads its rows, and `fill` one step's tile.
    pub(super) fn run(
        &self,
        work: Work,
        count: impl Fn(&Item) -> Val<u32>,
        hold: impl Fn(&Item, &Filling),
        fill: impl Fn(&Item, Val<u32>, &Filling),
        consume: impl Fn(&Item, Stage, Steps),
    ) {
        let each = |body: &dyn Fn(&Item, Steps)| {
            // SAFETY: the threads that call this have not touched global memory yet.
            unsafe { overlap_launch() };
            work.for_each(|item| {
                body(&item, Steps { feed: self, count: count(&item), fill: &|step, stage| fill(&item, step, stage) })
            });
        };
        if !self.config.is_hopper() {
            return each(&|item, steps| {
                self.held.produce(|stage| hold(item, stage));
                (1..self.config.stages).for_each(|step| steps.produce((step - 1).into()));
                consume(item, self.held.acquire(), steps);
            });
        }
        let producer = |item: &Item, steps: Steps| {
            self.held.produce(|stage| hold(item, stage));
            range(0, steps.count).for_each(|step| self.steps.produce(|stage| fill(item, step, stage)));
        };
        self.steps.specialize(
            || each(&producer),
            |_, _| {
                self.turns.begin();
                each(&|item, steps| consume(item, self.held.acquire(), steps));
                self.turns.end();
            },
        );
    }
}

impl Turns {
    /// Gives the first its turn.
    pub(super) fn begin(&self) {
        when((warp_index() / 4).eq(self.count - 1), || self.pass());
    }

    pub(super) fn wait(&self) {
        self.barriers.inspect(|barriers| barriers.sync(warp_index() / 4));
    }

    pub(super) fn pass(&self) {
        self.barriers.inspect(|barriers| barriers.arrive(warp_index() / 4 + 1));
    }

    /// Takes the last turn that was passed, so that no barrier is left half full.
    pub(super) fn end(&self) {
        when(warp_index().lt(4), || self.wait());
    }
}

impl Steps<'_> {
    fn produce(&self, step: Val<u32>) {
        self.feed.steps.produce(|stage| when(step.lt(self.count), || (self.fill)(step, stage)));
    }
}

impl DeviceIterator for Steps<'_> {
    type Item = (Val<u32>, Stage);

    fn for_each(self, body: impl Fn(Self::Item)) {
        let Feed { config, steps, held, .. } = self.feed;
        range(0, self.count).for_each(|step| {
            let stage = steps.acquire();
            if !config.is_hopper() {
                self.produce(step + (config.stages - 1));
            }
            body((step, stage));
            self.feed.wait(0);
            steps.release();
        });
        held.release();
    }
}

impl<T: Element> Outlet<T> {
    /// Sends sums off a piece at a time, each through `finish`, which is also given its first row.
    pub(super) fn send(
        &self,
        window: &Window<T, ReadWrite>,
        sums: &Tile<f32>,
        finish: impl Fn(Tile<f32>, u32) -> Tile<f32>,
    ) {
        for origin in self.origins(sums) {
            let (window, piece) =
                (window.part(origin, self.piece), finish(sums.piece(origin, self.piece), origin[0]).cast());
            match &self.staging {
                Some(staging) => staging.store(&window, &piece),
                None => window.store(&piece),
            }
        }
    }

    /// Sends sums off, each times its row's factor.
    pub(super) fn send_scaled(&self, window: &Window<T, ReadWrite>, sums: &Tile<f32>, factors: &Tile<f32>) {
        self.send(window, sums, |piece, row| piece * factors.piece([row, 0], [self.piece[0], 1]));
    }

    fn origins(&self, sums: &Tile<f32>) -> impl Iterator<Item = [u32; 2]> {
        let ([rows, columns], [height, width]) = (sums.shape(), self.piece);
        (0..rows / height).flat_map(move |down| (0..columns / width).map(move |across| [down * height, across * width]))
    }
}

impl Outlet<f32> {
    /// Adds sums to a window, in no fixed order with those of other blocks.
    pub(super) fn add(&self, window: &Window<f32, ReadWrite>, sums: &Tile<f32>) {
        let Some(staging) = &self.staging else {
            return fail("there is no shared memory left to add the queries' gradients from");
        };
        self.origins(sums)
            .for_each(|origin| staging.add(&window.part(origin, self.piece), &sums.piece(origin, self.piece)));
    }
}
