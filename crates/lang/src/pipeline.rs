//! The multi-stage pipeline: a ring of shared tiles that are filled while others are used.

use std::cell::{Cell, RefCell};
use std::ops::Deref;
use std::rc::Rc;

use warploom_ir::{Eviction, Fence, Op, ScopeId};

use crate::tile::{TmaBoxes, copy_async};
use crate::view::allocate;
use crate::{
    Access, Coordinates, DeviceIterator, Element, IntoVal, Order, Peers, SharedTile, Val, Var, WARP, WARPGROUP, Window,
    branch, elect_one, fence_async_proxy, grid, lane_index, range, set_block, set_blocks_per_sm, sync_block, sync_warp,
    thread_index, trace, warp_index, when,
};

const WARPS_PER_GROUP: u32 = WARPGROUP / WARP;
const MBARRIER_BYTES: u32 = 8;

/// The warpgroups that take from a [specialised](Pipeline::specialized) pipeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Consumers {
    /// How many use each stage together.
    pub warpgroups: u32,
    /// How many such teams there are. They take [turns](Pipeline::turn), so one works on its result while another
    /// has the tensor cores.
    pub teams: u32,
}

/// A [`Ring`] of stages, and the threads that fill and use it. It may have [more rings](Self::ring).
#[derive(Debug)]
pub struct Pipeline(Ring);

/// Stages in shared memory, which are [produced](Self::produce), [acquired](Self::acquire) and
/// [released](Self::release) in one order.
#[derive(Debug)]
pub struct Ring {
    stages: u32,
    specialized: Option<(Rc<Specialized>, Barriers)>,
    produced: Cursor,
    acquired: Cursor,
    released: Cursor,
    /// In a specialised pipeline: whether this thread has used a stage otherwise than by `wgmma`.
    was_accessed: Option<Var<bool>>,
}

/// What the rings of a specialised pipeline have in common.
#[derive(Debug)]
struct Specialized {
    consumers: Consumers,
    producer_registers: Cell<u32>,
    /// Each ring's mbarriers, and its producer's place.
    rings: RefCell<Vec<(Barriers, Cursor)>>,
    /// The shared offset of an mbarrier for each team's turn.
    turn_barriers: u32,
    turns: Var<u32>,
    /// Whose work is being traced.
    role: Cell<Option<Role>>,
}

/// A ring's mbarriers: one for each stage being full, and then one for each being empty.
#[derive(Clone, Copy, Debug)]
struct Barriers {
    offset: u32,
    stages: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Role {
    Producer,
    Consumer,
}

/// A place in the ring, and the parity of the laps so far.
#[derive(Clone, Copy, Debug)]
struct Cursor {
    stage: Var<u32>,
    lap: Var<u32>,
}

/// A shared tile in each stage of a pipeline.
#[derive(Clone, Copy, Debug)]
pub struct Staged<T> {
    first: SharedTile<T>,
    stages: u32,
}

/// A stage that holds data.
#[derive(Clone, Copy, Debug)]
pub struct Stage {
    index: Val<u32>,
    stages: u32,
}

/// A stage that is being filled.
#[derive(Debug)]
pub struct Filling {
    stage: Stage,
    /// Its mbarrier, in a specialised pipeline.
    full: Option<Val<u32>>,
    /// Bytes are counted while tracing, so each copy must be in this block, where it runs exactly once.
    scope: Option<ScopeId>,
    bytes: Rc<Cell<u32>>,
    eviction: Eviction,
    is_cached: bool,
}

fn scope() -> Option<ScopeId> {
    trace::build(|builder| builder.scope())
}

impl Cursor {
    fn new() -> Self {
        Self { stage: Var::new(0), lap: Var::new(0) }
    }

    /// The stage and the lap that it was at.
    fn advance(&self, stages: u32) -> (Val<u32>, Val<u32>) {
        let (stage, lap) = (self.stage.get(), self.lap.get());
        let is_last = stage.eq(stages - 1);
        self.stage.set(is_last.select(0, stage + 1));
        self.lap.set(lap ^ is_last.cast::<u32>());
        // The mask changes nothing, but bounds the addresses that follow from the stage.
        (stage & (stages.next_power_of_two() - 1), lap)
    }

    fn skip(&self, count: Val<u32>, stages: u32) {
        let place = self.stage + count % (2 * stages);
        self.lap.set(self.lap ^ (place / stages % 2));
        self.stage.set(place % stages);
    }
}

impl Barriers {
    fn full(self, stage: Val<u32>) -> Val<u32> {
        stage * MBARRIER_BYTES + self.offset
    }

    fn empty(self, stage: Val<u32>) -> Val<u32> {
        self.full(stage + self.stages)
    }

    /// Waits until nothing more is on its way to this ring: no copy, and in a cluster no release from a peer.
    fn drain(self, produced: Cursor, cluster: u32) {
        let (next, lap) = (produced.stage.get(), produced.lap.get());
        let last = if cluster > 1 { Self::empty } else { Self::full };
        // The stages from the next one on were last filled a lap ago. In the first lap, that wait passes at once.
        range(0, self.stages).for_each(|stage| wait(last(self, stage), lap ^ stage.ge(next).cast::<u32>()));
    }
}

fn wait(barrier: Val<u32>, parity: Val<u32>) {
    trace::push(Op::MbarrierWait { barrier: barrier.ir(), parity: parity.ir() });
}

impl Deref for Pipeline {
    type Target = Ring;

    fn deref(&self) -> &Ring {
        &self.0
    }
}

impl Pipeline {
    /// A pipeline that all threads of the block both fill, by `cp.async`, and use.
    ///
    /// Produce `stages - 1` first. Then at each step acquire one and produce one, empty ones when there is no more:
    /// acquiring a stage releases the last.
    #[track_caller]
    pub fn new(stages: u32) -> Self {
        let _line = trace::line();
        Self(Ring::new(stages, 2, None))
    }

    /// A pipeline that one thread fills by TMA, and that other warpgroups use. This sets the block: the consumers, and
    /// then a warpgroup for the producer. [`Self::specialize`] sends each to its work.
    #[track_caller]
    pub fn specialized(stages: u32, consumers: Consumers) -> Self {
        let (_line, warpgroups) = (trace::line(), consumers.warpgroups.saturating_mul(consumers.teams));
        if !trace::check((1..=4).contains(&warpgroups), || {
            format!("a pipeline has 1 to 4 warpgroups of consumers, not {warpgroups}")
        }) {
            return Self::specialized(stages, Consumers { warpgroups: 1, teams: 1 });
        }
        set_block([(warpgroups + 1) * WARPGROUP]);
        set_blocks_per_sm(1);
        let specialized = Specialized {
            consumers,
            producer_registers: Cell::new(if warpgroups == 2 { 40 } else { 32 }),
            rings: RefCell::default(),
            turn_barriers: allocate((consumers.teams * MBARRIER_BYTES).into(), MBARRIER_BYTES),
            turns: Var::new(0),
            role: Cell::new(None),
        };
        Self(Ring::new(stages, 2, Some(Rc::new(specialized))))
    }

    /// Another ring, for tiles that come at another pace. With one stage it holds tiles that stay for many steps: the
    /// producer of a specialised pipeline refills it once it is released, and any other pipeline fills it once.
    #[track_caller]
    pub fn ring(&self, stages: u32) -> Ring {
        let _line = trace::line();
        trace::check(!trace::with(|tracer| tracer.is_specialized), || "a ring is added before `specialize`".into());
        Ring::new(stages, 1, self.specialized.as_ref().map(|(specialized, _)| specialized.clone()))
    }

    /// Leaves the producer's threads so many registers, a multiple of 8 from 24 to 88, and the consumers the rest.
    /// Without it they have 40 beside two warpgroups, and 32 beside more.
    #[track_caller]
    pub fn set_producer_registers(&self, count: u32) {
        let is_possible = (24..=88).contains(&count) && count.is_multiple_of(8);
        if trace::check(is_possible, || format!("a producer has a multiple of 8 registers from 24 to 88, not {count}"))
            && let Some((specialized, _)) = &self.specialized
        {
            specialized.producer_registers.set(count);
        }
    }

    /// Runs `producer` in one thread, and `consumer` in each warpgroup of consumers, with its team and its place in that.
    /// The consumers get the registers that the producer does not need.
    ///
    /// A kernel calls this once, outside any branch or loop, and no thread may exit before it is over. In a
    /// cluster the producer ends only when all that it produced has been released, so that its block outlives those arrivals.
    #[track_caller]
    pub fn specialize(&self, producer: impl Fn(), consumer: impl Fn(Val<u32>, Val<u32>)) {
        let line = trace::line();
        let Some((specialized, _)) = &self.specialized else {
            return trace::fail("only a pipeline from `Pipeline::specialized` has a producer of its own");
        };
        let Specialized { consumers: Consumers { warpgroups, teams }, turn_barriers, ref role, .. } = **specialized;
        let rings = specialized.rings.borrow().clone();
        let is_first = trace::with(|tracer| !std::mem::replace(&mut tracer.is_specialized, true));
        trace::check(is_first && scope().is_none(), || "`specialize` comes once, outside any branch or loop".into());
        let (warps, cluster) = (warpgroups * WARPS_PER_GROUP, grid::config().cluster);
        when(thread_index().eq(0), || {
            let init = |barrier: Val<u32>, arrivals| trace::push(Op::MbarrierInit { barrier: barrier.ir(), arrivals });
            for (barriers, _) in &rings {
                (0..barriers.stages).for_each(|stage| init(barriers.full(stage.into()), 1));
                (0..barriers.stages).for_each(|stage| init(barriers.empty(stage.into()), warps * cluster));
            }
            (0..teams).for_each(|team| init((turn_barriers + team * MBARRIER_BYTES).into(), warps));
            trace::push(Op::Fence(Fence::MbarrierInit));
        });
        if cluster > 1 {
            trace::push(Op::ClusterBarrier { relaxed: true })
        } else {
            sync_block()
        }

        let (consuming, warpgroup) = (warpgroups * teams, warp_index() / WARPS_PER_GROUP);
        let set_registers = |is_consumer: bool| {
            let each = trace::target().registers_per_sm() / ((consuming + 1) * WARPGROUP) / 8 * 8;
            let producer = specialized.producer_registers.get();
            let count = if is_consumer { (each * (consuming + 1) - producer) / consuming / 8 * 8 } else { producer };
            if consuming > 1 {
                trace::push(Op::SetRegisters { count, increase: is_consumer });
            }
        };
        branch(warpgroup.lt(consuming), |is_consumer| {
            set_registers(is_consumer);
            role.set(Some(if is_consumer { Role::Consumer } else { Role::Producer }));
            if is_consumer {
                let team = warpgroup / warpgroups % teams;
                line.resume(|| consumer(team, warpgroup % warpgroups));
            } else {
                let produce_all = || {
                    line.resume(&producer);
                    rings.iter().for_each(|&(barriers, produced)| barriers.drain(produced, cluster));
                };
                when(warp_index().eq(consuming * WARPS_PER_GROUP), || when(elect_one(), produce_all));
            }
        });
        role.set(None);
        trace::refuse_exits("a thread cannot exit before or inside `specialize`: the others rely on it");
    }

    /// Runs `consume`, which acquires exactly `stages` stages of the pipeline's own ring, once the team before this one
    /// has acquired as many.
    #[track_caller]
    pub fn turn(&self, stages: impl IntoVal<u32>, consume: impl FnOnce()) {
        let line = trace::line();
        self.barriers("turn", Role::Consumer);
        let Some(&Specialized {
            consumers: Consumers { warpgroups, teams: teams @ 2.. }, turns, turn_barriers, ..
        }) = self.specialized.as_ref().map(|(specialized, _)| &**specialized)
        else {
            return line.resume(consume);
        };
        let (team, turn) = (warp_index() / (warpgroups * WARPS_PER_GROUP) % teams, turns.get());
        let others = turn.eq(0).select(team, teams - 1) * (stages.into_val() % (2 * self.stages));
        [&self.acquired, &self.released].into_iter().for_each(|cursor| cursor.skip(others, self.stages));
        let [own, next] = [team, (team + 1) % teams].map(|team| team * MBARRIER_BYTES + turn_barriers);
        wait(own, (turn + team.eq(0).cast::<u32>()) % 2);
        line.resume(consume);
        when(elect_one(), || trace::push(Op::MbarrierArrive { barrier: next.ir(), rank: None, bytes: None }));
        turns.set(turn + 1);
    }
}

impl Ring {
    fn new(stages: u32, fewest: u32, specialized: Option<Rc<Specialized>>) -> Self {
        trace::check((fewest..=32).contains(&stages), || format!("a pipeline has {fewest} to 32 stages, not {stages}"));
        let (stages, produced) = (stages.clamp(fewest, 32), Cursor::new());
        let specialized = specialized.map(|specialized| {
            let barriers = Barriers { offset: allocate((2 * stages * MBARRIER_BYTES).into(), MBARRIER_BYTES), stages };
            specialized.rings.borrow_mut().push((barriers, produced));
            (specialized, barriers)
        });
        let was_accessed = specialized.is_some().then(|| Var::new(false));
        Self { stages, specialized, produced, acquired: Cursor::new(), released: Cursor::new(), was_accessed }
    }

    /// Reserves a tile in each stage.
    #[track_caller]
    pub fn tile<T: Element>(&self, shape: [u32; 2], order: Order) -> Staged<T> {
        let mut first = SharedTile::several(self.stages, shape, order);
        first.was_accessed = self.was_accessed;
        Staged { first, stages: self.stages }
    }

    /// Its mbarriers, if it is specialised. Then a step outside the role that it belongs to is refused.
    fn barriers(&self, verb: &str, role: Role) -> Option<Barriers> {
        let (specialized, barriers) = self.specialized.as_ref()?;
        trace::check(specialized.role.get() == Some(role), || {
            let role = if role == Role::Producer { "producer" } else { "consumer" };
            format!("in a specialised pipeline, `{verb}` belongs in the {role} that is given to `specialize`")
        });
        Some(*barriers)
    }

    /// Waits until the next stage is free, and starts the copies that `fill` asks for.
    #[track_caller]
    pub fn produce(&self, fill: impl FnOnce(&Filling)) {
        let line = trace::line();
        let barriers = self.barriers("produce", Role::Producer);
        let (index, lap) = self.produced.advance(self.stages);
        if let Some(barriers) = barriers {
            wait(barriers.empty(index), lap ^ 1);
        }
        let filling = Filling {
            stage: Stage { index, stages: self.stages },
            full: barriers.map(|barriers| barriers.full(index)),
            scope: scope(),
            bytes: Rc::default(),
            eviction: Eviction::Normal,
            is_cached: false,
        };
        line.resume(|| fill(&filling));
        trace::push(match filling.full {
            Some(full) => {
                Op::MbarrierArrive { barrier: full.ir(), rank: None, bytes: Some(filling.bytes.get().into()) }
            }
            None => Op::CopyCommit,
        });
    }

    /// Waits until the next stage is full.
    #[track_caller]
    pub fn acquire(&self) -> Stage {
        let _line = trace::line();
        let barriers = self.barriers("acquire", Role::Consumer);
        let (index, lap) = self.acquired.advance(self.stages);
        if let Some(barriers) = barriers {
            wait(barriers.full(index), lap);
        } else {
            trace::push(Op::CopyWait { pending: self.stages.saturating_sub(2) });
            sync_block();
        }
        Stage { index, stages: self.stages }
    }

    /// In a specialised pipeline, hands the oldest acquired stage back to the producers of the whole cluster.
    #[track_caller]
    pub fn release(&self) {
        let _line = trace::line();
        let Some(barriers) = self.barriers("release", Role::Consumer) else { return };
        let empty = barriers.empty(self.released.advance(self.stages).0);
        let (cluster, lane) = (grid::config().cluster, lane_index());
        // An arrival can overtake loads that are still queued, and TMA would then overwrite what they are to read.
        self.was_accessed.inspect(|was_accessed| when(was_accessed.get(), fence_async_proxy));
        sync_warp();
        when(lane.lt(cluster), || {
            trace::push(Op::MbarrierArrive { barrier: empty.ir(), rank: (cluster > 1).then(|| lane.ir()), bytes: None })
        });
    }
}

impl Stage {
    /// This stage's tile.
    #[track_caller]
    pub fn tile<T: Element>(self, staged: &Staged<T>) -> SharedTile<T> {
        let _line = trace::line();
        let is_ours = trace::check(staged.stages == self.stages, || "the tile belongs to another pipeline".into());
        if is_ours { staged.first.nth(self.index) } else { staged.first }
    }
}

impl Filling {
    /// The same stage, whose TMA copies tell the L2 cache how soon to give their data up. `cp.async` takes no hint.
    pub fn evicting(&self, eviction: Eviction) -> Self {
        Self { eviction, bytes: self.bytes.clone(), ..*self }
    }

    /// The same stage, whose `cp.async` copies go through the L1 cache, or not. That suits short rows which many blocks
    /// read: L1 asks L2 once for a line that would else be asked for 16 bytes at a time.
    pub fn cached(&self, is_cached: bool) -> Self {
        Self { is_cached, bytes: self.bytes.clone(), ..*self }
    }

    /// Starts the copies that `fill` asks for so many times, in a loop on the device, with the index of each turn. It
    /// is the one loop that TMA's copies may stand in, and `fill` must not leave it.
    #[track_caller]
    pub fn repeat(&self, count: u32, fill: impl Fn(&Self, Val<u32>)) {
        let (line, bytes) = (trace::line(), Rc::new(Cell::new(0)));
        if count == 1 {
            return line.resume(|| fill(self, 0.into()));
        }
        self.check_scope();
        range(0, count).for_each(|index| {
            let jumps = trace::with(|tracer| tracer.jumps);
            line.resume(|| fill(&Self { scope: scope(), bytes: bytes.clone(), ..*self }, index));
            trace::check(jumps == trace::with(|tracer| tracer.jumps), || {
                "repeated copies cannot `break` or `continue`".into()
            });
        });
        self.bytes.set(self.bytes.get().saturating_add(count.saturating_mul(bytes.get())));
    }

    fn check_scope(&self) {
        trace::check(self.full.is_none() || scope() == self.scope, || {
            "a stage's TMA copies cannot be in a branch or a loop of their own".into()
        });
    }

    /// Copies a window into this stage's tile, with zeros for its padding.
    #[track_caller]
    pub fn copy<T: Element, A: Access>(&self, from: &Window<T, A>, to: &Staged<T>) {
        self.multicast(from, to, Peers::alone());
    }

    /// Like [`Self::copy`], for a window that all these peers copy at this step. With TMA each fetches a part, for all.
    #[track_caller]
    pub fn multicast<T: Element, A: Access>(&self, from: &Window<T, A>, to: &Staged<T>, peers: Peers) {
        let (_line, tile) = (trace::line(), self.stage.tile(to));
        let Some(full) = self.full else { return copy_async(from, &tile, self.is_cached) };
        self.check_scope();
        let Some(TmaBoxes { map, boxes }) = share(from, &tile, peers) else { return };
        let (multicast, eviction) = ((peers.count > 1).then(|| peers.mask.ir()), self.eviction);
        for (coordinates, shared) in boxes {
            trace::push(Op::TmaLoad { map, coordinates, shared, barrier: full.ir(), multicast, eviction });
        }
        self.bytes.set(self.bytes.get() + tile.shape().iter().product::<u32>() * size_of::<T>() as u32);
    }
}

impl<T: Element> Staged<T> {
    /// The same [part](SharedTile::part) of each stage's tile.
    #[track_caller]
    pub fn part(&self, origin: impl Coordinates<2>, shape: [u32; 2]) -> Self {
        Self { first: self.first.part(origin, shape), ..*self }
    }

    /// Asks for this block's share of a window that it will [multicast](Filling::multicast) to be brought into the L2
    /// cache. It is no access to global memory, so it may come before a wait for the kernel before. Patches are left out.
    #[track_caller]
    pub fn prefetch<A: Access>(&self, from: &Window<T, A>, peers: Peers) {
        let _line = trace::line();
        let is_box = from.view.global_outline().is_some_and(|(_, outline)| outline.patches.is_none());
        if let Some(TmaBoxes { map, boxes }) = is_box.then(|| share(from, &self.first, peers)).flatten() {
            boxes.into_iter().for_each(|(coordinates, _)| trace::push(Op::TmaPrefetch { map, coordinates }));
        }
    }
}

/// The boxes that this block fetches of a window that its peers need too.
fn share<T: Element, A: Access>(from: &Window<T, A>, tile: &SharedTile<T>, peers: Peers) -> Option<TmaBoxes> {
    let ([lines, length], count) = (tile.order.arrange(tile.shape()), peers.count);
    let divides = trace::check(lines.is_multiple_of(count), || format!("{count} blocks cannot share {lines} lines"));
    (divides && from.fits(tile.shape())).then_some(())?;
    let origin = tile.order.arrange([peers.index * (lines / count), 0.into()]);
    let shape = tile.order.arrange([lines / count, length]);
    let boxes = TmaBoxes::new(&from.part(origin, shape), &tile.part(origin, shape), false);
    boxes.inspect_err(|reason| trace::fail(format!("a specialised pipeline copies by TMA, but {reason}"))).ok()
}
