//! The multi-stage pipeline: a ring of shared tiles that are filled while others are used.

mod stage;

use std::cell::{Cell, RefCell};
use std::ops::Deref;
use std::rc::Rc;

use warploom_ir::{Eviction, Feature, Fence, Op, ScopeId, Type};

use self::stage::AnyStaged;
pub use self::stage::{Filling, Stage, Staged};
use crate::shared_memory::{MBARRIER_BYTES, reserve_mbarriers};
use crate::sync::Party;
use crate::tile::AnySharedTile;
use crate::{
    DeviceIterator, Element, IntoVal, Order, Val, Var, WARP, WARPGROUP, branch, elect_one,
    fence_async_proxy, grid, lane_index, range, report, set_block, set_blocks_per_sm, sync_block,
    sync_warp, thread_index, trace, warp_index, when,
};

const WARPS_PER_GROUP: u32 = WARPGROUP / WARP;

/// The warpgroups that take from a [specialised](Pipeline::specialized) pipeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Consumers {
    /// How many use each stage together.
    pub warpgroups: u32,
    /// How many such teams there are. Two or more are ping-pong consumers: they take
    /// [turns](Pipeline::turn), so that one runs its epilogue while another has the tensor cores.
    #[doc(alias = "ping-pong")]
    pub teams: u32,
}

impl Consumers {
    /// What a target must have for a specialised pipeline with any number of them.
    pub const FEATURES: [Feature; 2] = [Feature::Tma, Feature::Mbarriers];
}

/// A [`Ring`] of stages, and the threads that fill and use it. It may have [more
/// rings](Self::ring).
#[derive(Debug)]
pub struct Pipeline(Ring);

/// Stages in shared memory, which are [produced](Self::produce), [acquired](Self::acquire) and
/// [released](Self::release) in one order.
#[derive(Debug)]
pub struct Ring {
    stages: Length,
    specialized: Option<(Rc<Specialized>, Barriers)>,
    produced: Cursor,
    acquired: Cursor,
    released: Cursor,
    /// In a specialised pipeline: whether this thread has used a stage otherwise than by `wgmma`.
    was_accessed: Option<Var<bool>>,
}

/// The stages of a ring: how many it has, and how many of them it uses.
#[derive(Clone, Debug)]
struct Length {
    all: u32,
    used: Rc<Cell<Val<u32>>>,
}

/// What the rings of a specialised pipeline have in common.
#[derive(Debug)]
struct Specialized {
    consumers: Consumers,
    producer_registers: Cell<u32>,
    producers: Cell<u32>,
    /// Whether each of them is a warp.
    has_whole_warps: Cell<bool>,
    /// Each ring's mbarriers, its producer's place, and its length.
    rings: RefCell<Vec<(Barriers, Cursor, Length)>>,
    /// The shared offset of the ping-pong consumers' order barriers: one mbarrier for each team.
    order_barriers: u32,
    /// How many turns this thread has had.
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

/// A stage of the ring, and the phase bit, which flips each time that the ring wraps.
#[derive(Clone, Copy, Debug)]
struct Cursor {
    stage: Var<u32>,
    phase: Var<u32>,
}

fn scope() -> Option<ScopeId> {
    trace::build(|builder| builder.scope())
}

impl Length {
    fn at(&self, index: Val<u32>) -> Stage {
        Stage {
            index,
            stages: self.all,
            used: self.used.get(),
        }
    }
}

impl Cursor {
    fn new() -> Self {
        Self {
            stage: Var::new(0),
            phase: Var::new(0),
        }
    }

    /// The stage and the phase that it was at.
    fn advance(&self, stages: &Length) -> (Val<u32>, Val<u32>) {
        let (stage, phase) = (self.stage.get(), self.phase.get());
        let is_last = stage.eq(stages.used.get() - 1);
        self.stage.set(is_last.select(0, stage + 1));
        self.phase.set(phase ^ is_last.cast::<u32>());
        // The mask changes nothing, but bounds the addresses that follow from the stage.
        (stage & (stages.all.next_power_of_two() - 1), phase)
    }

    fn skip(&self, count: Val<u32>, stages: Val<u32>) {
        let place = self.stage + count % (stages * 2);
        self.phase.set(self.phase ^ (place / stages % 2));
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

    /// Waits until nothing more is on its way to this ring: no copy, and in a cluster no release
    /// from a peer.
    fn drain(self, produced: Cursor, stages: Val<u32>, cluster: u32) {
        let (next, phase) = (produced.stage.get(), produced.phase.get());
        let last = if cluster > 1 { Self::empty } else { Self::full };
        // The stages from the next one on were last filled in the previous phase. In the first,
        // that wait passes at once.
        range(0, stages)
            .for_each(|stage| wait(last(self, stage), phase ^ stage.ge(next).cast::<u32>()));
    }
}

fn wait(barrier: Val<u32>, parity: Val<u32>) {
    trace::push(Op::MbarrierWait {
        barrier: barrier.ir(),
        parity: parity.ir(),
    });
}

impl Deref for Pipeline {
    type Target = Ring;

    fn deref(&self) -> &Ring {
        &self.0
    }
}

impl Pipeline {
    /// A pipeline that all threads of the block both fill and use. They copy by `cp.async`, or on a
    /// target without it through registers.
    ///
    /// Produce `stages - 1` first. Then at each step acquire one and produce one, empty ones when
    /// there is no more: acquiring a stage releases the last.
    #[track_caller]
    pub fn new(stages: u32) -> Self {
        let _line = trace::line();
        Self(Ring::new(stages, 2, None))
    }

    /// A pipeline that one thread fills by TMA, and that other warpgroups use. This sets the block:
    /// the consumers, and then a warp for the producer, or a warpgroup where that can give up its
    /// registers. [`Self::specialize`] sends each to its work.
    #[track_caller]
    pub fn specialized(stages: u32, consumers: Consumers) -> Self {
        let (_line, warpgroups) = (
            trace::line(),
            consumers.warpgroups.saturating_mul(consumers.teams),
        );
        if !trace::check((1..=4).contains(&warpgroups), || {
            format!("a pipeline has 1 to 4 warpgroups of consumers, not {warpgroups}")
        }) {
            return Self::specialized(
                stages,
                Consumers {
                    warpgroups: 1,
                    teams: 1,
                },
            );
        }
        let producers = match trace::target().has(Feature::SetRegisters) {
            true => WARPGROUP,
            false => WARP,
        };
        set_block([warpgroups * WARPGROUP + producers]);
        set_blocks_per_sm(1);
        let specialized = Specialized {
            consumers,
            producer_registers: Cell::new(if warpgroups == 2 { 40 } else { 32 }),
            producers: Cell::new(1),
            has_whole_warps: Cell::new(false),
            rings: RefCell::default(),
            order_barriers: reserve_mbarriers(consumers.teams),
            turns: Var::new(0),
            role: Cell::new(None),
        };
        Self(Ring::new(stages, 2, Some(Rc::new(specialized))))
    }

    /// Another ring, for tiles that come at another pace. With one stage it holds tiles that stay
    /// for many steps: the producer of a specialised pipeline refills it once it is released, and
    /// any other pipeline fills it once.
    #[track_caller]
    pub fn ring(&self, stages: u32) -> Ring {
        let _line = trace::line();
        trace::check(!trace::with(|tracer| tracer.is_specialized), || {
            "a specialised block's rings are all made before its work, which is `Pipeline::specialize` or \
             `MmaBlock::run`"
                .into()
        });
        Ring::new(
            stages,
            1,
            self.specialized
                .as_ref()
                .map(|(specialized, _)| specialized.clone()),
        )
    }

    /// Leaves the producer's threads so many registers, a multiple of 8 from 24 to 88, and the
    /// consumers the rest. Without it they have 40 beside two warpgroups, and 32 beside more.
    #[track_caller]
    pub fn set_producer_registers(&self, count: u32) {
        let is_possible = (24..=88).contains(&count) && count.is_multiple_of(8);
        if trace::check(is_possible, || {
            format!("a producer has a multiple of 8 registers from 24 to 88, not {count}")
        }) && let Some((specialized, _)) = &self.specialized
        {
            specialized.producer_registers.set(count);
        }
    }

    /// Has one thread of each of so many warps, up to 4, run the producer's work. That suits a stage
    /// of many small copies. Each produces every stage, and copies [its own](Ring::producer_index)
    /// part of it.
    #[track_caller]
    pub fn set_producers(&self, count: u32) {
        let has_warpgroup = trace::target().has(Feature::SetRegisters);
        let most = if has_warpgroup { WARPS_PER_GROUP } else { 1 };
        if trace::check((1..=most).contains(&count), || {
            format!("on this target a pipeline has 1 to {most} producers, not {count}")
        }) && let Some((specialized, _)) = &self.specialized
        {
            specialized.producers.set(count);
        }
    }

    /// Like [`Self::set_producers`], with all the lanes of those warps. They may then also
    /// [store](Filling::store) tiles that they have loaded and converted themselves.
    #[track_caller]
    pub fn set_producer_warps(&self, count: u32) {
        self.set_producers(count);
        if let Some((specialized, _)) = &self.specialized {
            specialized.has_whole_warps.set(true);
        }
    }

    /// Runs `producer` in one thread, and `consumer` in each warpgroup of consumers, with its team
    /// and its index in the team. The consumers get the registers that the producer does not need.
    ///
    /// A kernel calls this once, outside any branch or loop, and no thread may exit before it is
    /// over. In a cluster the producer ends only when all that it produced has been released, so
    /// that its block outlives those arrivals.
    #[track_caller]
    pub fn specialize(&self, producer: impl Fn(), consumer: impl Fn(Val<u32>, Val<u32>)) {
        self.trace_roles(&producer, &consumer);
    }

    #[track_caller]
    fn trace_roles(&self, producer: &dyn Fn(), consumer: &dyn Fn(Val<u32>, Val<u32>)) {
        let line = trace::line();
        let Some((specialized, _)) = &self.specialized else {
            return trace::fail(
                "only a pipeline from `Pipeline::specialized` has a producer of its own",
            );
        };
        let Specialized {
            consumers: Consumers { warpgroups, teams },
            order_barriers,
            ref role,
            ..
        } = **specialized;
        let rings = specialized.rings.borrow().clone();
        let is_first = trace::with(|tracer| !std::mem::replace(&mut tracer.is_specialized, true));
        trace::check(is_first && scope().is_none(), || {
            "`specialize` comes once, outside any branch or loop".into()
        });
        let (warps, cluster) = (warpgroups * WARPS_PER_GROUP, grid::config().cluster);
        when(thread_index().eq(0), || {
            let init = |barrier: Val<u32>, arrivals| {
                trace::push(Op::MbarrierInit {
                    barrier: barrier.ir(),
                    arrivals,
                })
            };
            for (barriers, ..) in &rings {
                (0..barriers.stages)
                    .for_each(|stage| init(barriers.full(stage.into()), self.producers()));
                (0..barriers.stages)
                    .for_each(|stage| init(barriers.empty(stage.into()), warps * cluster));
            }
            (0..teams)
                .for_each(|team| init((order_barriers + team * MBARRIER_BYTES).into(), warps));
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
            let count = if is_consumer {
                (each * (consuming + 1) - producer) / consuming / 8 * 8
            } else {
                producer
            };
            if consuming > 1 && trace::target().has(Feature::SetRegisters) {
                trace::push(Op::SetRegisters {
                    count,
                    increase: is_consumer,
                });
            }
        };
        branch(warpgroup.lt(consuming), |is_consumer| {
            set_registers(is_consumer);
            role.set(Some(if is_consumer {
                Role::Consumer
            } else {
                Role::Producer
            }));
            trace::with(|tracer| {
                tracer.party = match is_consumer && teams == 1 {
                    true => Party::Consumers(warpgroups * WARPGROUP, None),
                    false => Party::Apart,
                }
            });
            if is_consumer {
                let team = warpgroup / warpgroups % teams;
                line.resume(|| consumer(team, warpgroup % warpgroups));
            } else {
                let produce_all = || {
                    line.resume(producer);
                    rings.iter().for_each(|(barriers, produced, stages)| {
                        barriers.drain(*produced, stages.used.get(), cluster)
                    });
                };
                let first = consuming * WARPS_PER_GROUP;
                let is_producer = match self.producers() {
                    1 => warp_index().eq(first),
                    count => warp_index().lt(first + count),
                };
                when(is_producer, || match specialized.has_whole_warps.get() {
                    true => produce_all(),
                    false => when(elect_one(), produce_all),
                });
            }
        });
        role.set(None);
        trace::with(|tracer| tracer.party = Party::Block);
        trace::refuse_exits(
            "a thread cannot exit before or inside `specialize`: the others rely on it",
        );
    }

    /// Runs `consume`, which acquires exactly `stages` stages of the pipeline's own ring, once the
    /// team before this one has acquired as many. This is the order barrier of ping-pong consumers.
    #[track_caller]
    pub fn turn(&self, stages: impl IntoVal<u32>, consume: impl FnOnce()) {
        self.trace_turn(stages.into_val(), Box::new(consume));
    }

    #[track_caller]
    fn trace_turn(&self, stages: Val<u32>, consume: Box<dyn FnOnce() + '_>) {
        let line = trace::line();
        self.barriers("turn", Role::Consumer);
        let Some(&Specialized {
            consumers:
                Consumers {
                    warpgroups,
                    teams: teams @ 2..,
                },
            turns,
            order_barriers,
            ..
        }) = self
            .specialized
            .as_ref()
            .map(|(specialized, _)| &**specialized)
        else {
            return line.resume(consume);
        };
        let (team, turn) = (
            warp_index() / (warpgroups * WARPS_PER_GROUP) % teams,
            turns.get(),
        );
        let length = self.stages.used.get();
        let others = turn.eq(0).select(team, teams - 1) * (stages % (length * 2));
        [&self.acquired, &self.released]
            .into_iter()
            .for_each(|cursor| cursor.skip(others, length));
        let [own, next] =
            [team, (team + 1) % teams].map(|team| team * MBARRIER_BYTES + order_barriers);
        wait(own, (turn + team.eq(0).cast::<u32>()) % 2);
        line.resume(consume);
        when(elect_one(), || {
            trace::push(Op::MbarrierArrive {
                barrier: next.ir(),
                rank: None,
                bytes: None,
            })
        });
        turns.set(turn + 1);
    }
}

impl Ring {
    fn new(stages: u32, fewest: u32, specialized: Option<Rc<Specialized>>) -> Self {
        trace::check((fewest..=32).contains(&stages), || {
            format!("a pipeline has {fewest} to 32 stages, not {stages}")
        });
        let (all, produced) = (stages.clamp(fewest, 32), Cursor::new());
        let stages = Length {
            all,
            used: Rc::new(Cell::new(all.into())),
        };
        let specialized = specialized.map(|specialized| {
            let barriers = Barriers {
                offset: reserve_mbarriers(2 * all),
                stages: all,
            };
            specialized
                .rings
                .borrow_mut()
                .push((barriers, produced, stages.clone()));
            (specialized, barriers)
        });
        let was_accessed = specialized.is_some().then(|| Var::new(false));
        Self {
            stages,
            specialized,
            produced,
            acquired: Cursor::new(),
            released: Cursor::new(),
            was_accessed,
        }
    }

    /// How many stages it has.
    pub fn stages(&self) -> u32 {
        self.stages.all
    }

    /// The threads that [share](Pipeline::set_producers) the work of a specialised pipeline's producer.
    pub fn producers(&self) -> u32 {
        let specialized = self.specialized.as_ref();
        specialized.map_or(1, |(specialized, _)| specialized.producers.get())
    }

    /// Which of them this one is.
    pub fn producer_index(&self) -> Val<u32> {
        warp_index() % WARPS_PER_GROUP % self.producers()
    }

    /// Starts again at the first stage, for another loop. It is for a ring that has no producer of
    /// its own, and in which no copy is pending.
    #[track_caller]
    pub fn restart(&self) {
        let _line = trace::line();
        trace::check(self.specialized.is_none(), || {
            "a specialised pipeline cannot start again".into()
        });
        self.produced.stage.set(0);
        self.acquired.stage.set(0);
    }

    /// Reserves a tile in each stage.
    #[track_caller]
    pub fn tile<T: Element>(&self, shape: [u32; 2], order: Order) -> Staged<T> {
        Staged::from_any(self.reserve(T::TYPE, self.stages.all, shape, order))
    }

    #[track_caller]
    fn reserve(&self, element: Type, count: u32, shape: [u32; 2], order: Order) -> AnyStaged {
        let mut first = AnySharedTile::several(element, count, shape, order);
        first.was_accessed = self.was_accessed;
        AnyStaged {
            first,
            stages: self.stages.all.into(),
            stride: first.bytes().into(),
            lines: None,
        }
    }

    /// Reserves a tile in each stage of a specialised pipeline, and a second one of which only the
    /// first so many `lines` are filled. They get the room of so many `whole` stages, and the ring
    /// goes round as many as then fit.
    ///
    /// A line is a row of a row-major tile, and a column of any other. The host must know their
    /// count, which must be a multiple of 8 for each of the peers that copy them. The lines past
    /// them are other stages' memory.
    ///
    /// It serves a swap-AB GEMM, whose tile's width is chosen at the launch.
    #[doc(alias = "swap-AB")]
    #[track_caller]
    pub fn elastic_tiles<A: Element, B: Element>(
        &self,
        whole: u32,
        tiles: [([u32; 2], Order); 2],
        lines: Val<u32>,
    ) -> (Staged<A>, Staged<B>) {
        let [a, b] = self.reserve_elastic([A::TYPE, B::TYPE], whole, tiles, lines);
        (Staged::from_any(a), Staged::from_any(b))
    }

    #[track_caller]
    fn reserve_elastic(
        &self,
        types: [Type; 2],
        whole: u32,
        [(shape, order), elastic]: [([u32; 2], Order); 2],
        lines: Val<u32>,
    ) -> [AnyStaged; 2] {
        let (_line, Length { all, used }) = (trace::line(), &self.stages);
        let is_possible =
            self.specialized.is_some() && (2..=*all).contains(&whole) && used.get().is(*all);
        if !trace::check(
            is_possible && scope().is_none() && !trace::with(|tracer| tracer.is_specialized),
            || {
                format!(
                    "a specialised ring takes elastic tiles once, before `specialize`, in the room of 2 to {all} stages"
                )
            },
        ) {
            return [
                self.reserve(types[0], *all, shape, order),
                self.reserve(types[1], *all, elastic.0, elastic.1),
            ];
        }
        let (b, a) = (
            self.reserve(types[1], whole, elastic.0, elastic.1),
            self.reserve(types[0], whole, shape, order),
        );
        let ([most, _], [a_bytes, b_bytes]) = (
            elastic.1.arrange(b.first.shape()),
            [a.first.bytes(), b.first.bytes()],
        );
        report::ensure(
            lines.le(most),
            "a tile of {} lines has no first {}",
            &[&most, &lines],
        );
        // Each tile starts on the unused lines of the one before. The last must still end within
        // the room.
        let (room, width) = (whole * (a_bytes + b_bytes), b.first.swizzle.bytes());
        let stride = (lines.div_ceil(8).clamp(1, most / 8) * 8 + (b_bytes / width - most)) * width;
        used.set(
            (room / (stride + a_bytes))
                .min((room - b_bytes) / stride + 1)
                .clamp(whole, *all),
        );
        let first = a.first.moved_by((whole - used.get()) * a_bytes);
        let stages = used.get();
        [
            AnyStaged { first, stages, ..a },
            AnyStaged {
                stages,
                stride,
                lines: Some(lines.min(most)),
                ..b
            },
        ]
    }

    /// Its mbarriers, if it is specialised. Then a step outside the role that it belongs to is
    /// refused.
    fn barriers(&self, verb: &str, role: Role) -> Option<Barriers> {
        let (specialized, barriers) = self.specialized.as_ref()?;
        trace::check(specialized.role.get() == Some(role), || {
            let role = if role == Role::Producer {
                "producer"
            } else {
                "consumer"
            };
            format!(
                "in a specialised pipeline, `{verb}` belongs in the {role} that is given to `specialize`"
            )
        });
        Some(*barriers)
    }

    /// Waits until the next stage is free, and starts the copies that `fill` asks for.
    #[track_caller]
    pub fn produce(&self, fill: impl FnOnce(&Filling)) {
        let filling = self.begin_filling();
        fill(&filling);
        filling.finish();
    }

    #[track_caller]
    fn begin_filling(&self) -> Filling {
        let _line = trace::line();
        let barriers = self.barriers("produce", Role::Producer);
        let (index, phase) = self.produced.advance(&self.stages);
        if let Some(barriers) = barriers {
            wait(barriers.empty(index), phase ^ 1);
        }
        Filling {
            stage: self.stages.at(index),
            full: barriers.map(|barriers| barriers.full(index)),
            is_by_warps: (self.specialized.as_ref())
                .is_some_and(|(specialized, _)| specialized.has_whole_warps.get()),
            scope: scope(),
            bytes: Rc::default(),
            eviction: Eviction::Normal,
            is_cached: false,
        }
    }

    /// Waits until the next stage is full.
    #[track_caller]
    pub fn acquire(&self) -> Stage {
        let _line = trace::line();
        let barriers = self.barriers("acquire", Role::Consumer);
        let (index, phase) = self.acquired.advance(&self.stages);
        if let Some(barriers) = barriers {
            wait(barriers.full(index), phase);
        } else {
            trace::push(Op::CopyWait {
                pending: self.stages.all.saturating_sub(2),
            });
            sync_block();
        }
        self.stages.at(index)
    }

    /// In a specialised pipeline, hands the oldest acquired stage back to the producers of the
    /// whole cluster.
    #[track_caller]
    pub fn release(&self) {
        let _line = trace::line();
        let Some(barriers) = self.barriers("release", Role::Consumer) else {
            return;
        };
        let empty = barriers.empty(self.released.advance(&self.stages).0);
        let (cluster, lane) = (grid::config().cluster, lane_index());
        // An arrival can overtake loads that are still queued, and TMA would then overwrite what
        // they are to read.
        self.was_accessed
            .inspect(|was_accessed| when(was_accessed.get(), fence_async_proxy));
        sync_warp();
        when(lane.lt(cluster), || {
            trace::push(Op::MbarrierArrive {
                barrier: empty.ir(),
                rank: (cluster > 1).then(|| lane.ir()),
                bytes: None,
            })
        });
    }
}
