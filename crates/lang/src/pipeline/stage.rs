//! One stage of a pipeline: its tiles, and the copies that fill them.

use std::cell::Cell;
use std::marker::PhantomData;
use std::rc::Rc;

use warploom_ir::{Eviction, Op, ScopeId};

use super::scope;
use crate::tile::{AnySharedTile, TmaBoxes, copy_async};
use crate::view::AnyWindow;
use crate::{
    Access, Coordinates, DeviceIterator, Element, Peers, SharedTile, Tile, Val, Window, elect_one,
    fence_async_proxy, range, report, sync_warp, trace, when,
};

/// A shared tile in each stage of a pipeline.
#[derive(Clone, Copy, Debug)]
pub struct Staged<T> {
    any: AnyStaged,
    marker: PhantomData<T>,
}

/// A [`Staged`] tile of any type.
#[derive(Clone, Copy, Debug)]
pub(super) struct AnyStaged {
    pub(super) first: AnySharedTile,
    /// The stages that it has room for.
    pub(super) stages: Val<u32>,
    /// The bytes from one stage's to the next.
    pub(super) stride: Val<u32>,
    /// How many of its lines TMA fills, if not all.
    pub(super) lines: Option<Val<u32>>,
}

/// A stage that holds data.
#[derive(Clone, Copy, Debug)]
pub struct Stage {
    pub(super) index: Val<u32>,
    /// Those of its ring, and how many of them that uses.
    pub(super) stages: u32,
    pub(super) used: Val<u32>,
}

/// A stage that is being filled.
#[derive(Debug)]
pub struct Filling {
    pub(super) stage: Stage,
    /// Its mbarrier, in a specialised pipeline.
    pub(super) full: Option<Val<u32>>,
    /// Whether its producers are whole warps, for each of which one lane must act.
    pub(super) is_by_warps: bool,
    /// Bytes are counted while tracing, so each copy must be in this block, where it runs exactly
    /// once.
    pub(super) scope: Option<ScopeId>,
    pub(super) bytes: Rc<Cell<Val<u32>>>,
    pub(super) eviction: Eviction,
    pub(super) is_cached: bool,
}

impl Stage {
    /// This stage's tile.
    #[track_caller]
    pub fn tile<T: Element>(self, staged: &Staged<T>) -> SharedTile<T> {
        SharedTile::from_any(self.any_tile(&staged.any))
    }

    #[track_caller]
    fn any_tile(self, staged: &AnyStaged) -> AnySharedTile {
        let _line = trace::line();
        let has_room = staged.stages.is(self.stages) || staged.stages.ir() == self.used.ir();
        let is_ours = trace::check(has_room, || "the tile belongs to another pipeline".into());
        if is_ours {
            staged.first.moved_by(self.index * staged.stride)
        } else {
            staged.first
        }
    }
}

impl Filling {
    /// The same stage, whose TMA copies tell the L2 cache how soon to give their data up.
    /// `cp.async` takes no hint.
    pub fn evicting(&self, eviction: Eviction) -> Self {
        Self {
            eviction,
            bytes: self.bytes.clone(),
            ..*self
        }
    }

    /// The same stage, whose `cp.async` copies go through the L1 cache, or not. That suits short
    /// rows which many blocks read: L1 asks L2 once for a line that would else be asked for 16
    /// bytes at a time.
    pub fn cached(&self, is_cached: bool) -> Self {
        Self {
            is_cached,
            bytes: self.bytes.clone(),
            ..*self
        }
    }

    /// Starts the copies that `fill` asks for so many times, in a loop on the device, with the
    /// index of each iteration. It is the one loop that TMA's copies may stand in, and `fill` must
    /// not leave it.
    #[track_caller]
    pub fn repeat(&self, count: u32, fill: impl Fn(&Self, Val<u32>)) {
        self.repeat_with(count, &fill);
    }

    #[track_caller]
    fn repeat_with(&self, count: u32, fill: &dyn Fn(&Self, Val<u32>)) {
        let (line, bytes) = (trace::line(), Rc::<Cell<Val<u32>>>::default());
        if count == 1 {
            return line.resume(|| fill(self, 0.into()));
        }
        self.check_scope();
        range(0, count).for_each(|index| {
            line.resume(|| {
                fill(
                    &Self {
                        scope: scope(),
                        bytes: bytes.clone(),
                        ..*self
                    },
                    index,
                )
            });
            trace::check(!crate::flow::has_jumped(), || {
                "repeated copies cannot `break` or `continue`".into()
            });
        });
        self.bytes.update(|before| before + bytes.get() * count);
    }

    /// Lets the stage count as full once its copies have arrived.
    #[track_caller]
    pub(super) fn finish(self) {
        let Some(full) = self.full else {
            return trace::push(Op::CopyCommit);
        };
        if self.is_by_warps {
            fence_async_proxy();
            sync_warp();
        }
        self.push_once(Op::MbarrierArrive {
            barrier: full.ir(),
            rank: None,
            bytes: Some(self.bytes.get().ir()),
        });
    }

    /// Has each producer do something once.
    fn push_once(&self, op: Op) {
        match self.is_by_warps {
            true => when(elect_one(), || trace::push(op.clone())),
            false => trace::push(op),
        }
    }

    /// Writes a tile to this stage's. In a specialised pipeline the producers must be [whole
    /// warps](super::Pipeline::set_producer_warps).
    #[track_caller]
    pub fn store<T: Element>(&self, tile: &Tile<T>, to: &Staged<T>) {
        let _line = trace::line();
        trace::check(self.full.is_none() || self.is_by_warps, || {
            "a producer that is one thread cannot store a tile".into()
        });
        self.stage.tile(to).store(tile);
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

    /// Like [`Self::copy`], for a window that all these peers copy at this step. With TMA each
    /// fetches a part, for all.
    #[track_caller]
    pub fn multicast<T: Element, A: Access>(
        &self,
        from: &Window<T, A>,
        to: &Staged<T>,
        peers: Peers,
    ) {
        self.start_copy(&from.any, &to.any, peers);
    }

    #[track_caller]
    fn start_copy(&self, from: &AnyWindow, to: &AnyStaged, peers: Peers) {
        let (_line, tile) = (trace::line(), self.stage.any_tile(to));
        let Some(full) = self.full else {
            return copy_async(from, &tile, self.is_cached);
        };
        let [lines, length] = tile.order.arrange(tile.shape());
        self.check_scope();
        let Some(TmaBoxes { map, boxes }) = share(from, &tile, to.lines, peers) else {
            return;
        };
        let (multicast, eviction) = ((peers.count > 1).then(|| peers.mask.ir()), self.eviction);
        for (coordinates, shared) in boxes {
            self.push_once(Op::TmaLoad {
                map,
                coordinates,
                shared,
                barrier: full.ir(),
                multicast,
                eviction,
            });
        }
        self.bytes
            .update(|before| before + to.lines.unwrap_or(lines.into()) * (length * tile.size()));
    }
}

impl<T: Element> Staged<T> {
    pub(super) fn from_any(any: AnyStaged) -> Self {
        Self {
            any,
            marker: PhantomData,
        }
    }

    /// The rows and columns of each stage's tile.
    pub fn shape(&self) -> [u32; 2] {
        self.any.first.shape()
    }

    /// The transpose of each stage's tile: the same memory.
    pub fn t(&self) -> Self {
        let first = self.any.first.t();
        Self::from_any(AnyStaged { first, ..self.any })
    }

    /// The same [part](SharedTile::part) of each stage's tile.
    #[track_caller]
    pub fn part(&self, origin: impl Coordinates<2>, shape: [u32; 2]) -> Self {
        Self::from_any(self.any.part(origin.coordinates(), shape))
    }

    /// Asks for this block's share of a window that it will [multicast](Filling::multicast) to be
    /// brought into the L2 cache. It is no access to global memory, so it may come before a wait
    /// for the kernel before. Patches are left out.
    #[track_caller]
    pub fn prefetch<A: Access>(&self, from: &Window<T, A>, peers: Peers) {
        self.any.prefetch(&from.any, peers);
    }
}

impl AnyStaged {
    #[track_caller]
    fn part(&self, origin: [Val<u32>; 2], shape: [u32; 2]) -> Self {
        let first = self.first.part(origin, shape);
        trace::check(self.lines.is_none() || shape == self.first.shape(), || {
            "an elastic tile has no parts".into()
        });
        Self { first, ..*self }
    }

    #[track_caller]
    fn prefetch(&self, from: &AnyWindow, peers: Peers) {
        let _line = trace::line();
        let is_box = from
            .view
            .tma_source()
            .is_some_and(|(_, tma)| tma.patches.is_none());
        if let Some(TmaBoxes { map, boxes }) = is_box
            .then(|| share(from, &self.first, self.lines, peers))
            .flatten()
        {
            boxes
                .into_iter()
                .for_each(|(coordinates, _)| trace::push(Op::TmaPrefetch { map, coordinates }));
        }
    }
}

/// The boxes that this block fetches of a window that its peers need too, or of its `first_lines`.
fn share(
    from: &AnyWindow,
    tile: &AnySharedTile,
    first_lines: Option<Val<u32>>,
    peers: Peers,
) -> Option<TmaBoxes> {
    let ([lines, length], count) = (tile.order.arrange(tile.shape()), peers.count);
    let divides = trace::check(lines.is_multiple_of(count), || {
        format!("{count} blocks cannot share {lines} lines")
    });
    (divides && from.fits(tile.shape())).then_some(())?;
    let own_lines = first_lines.map(|lines| {
        let own = (lines / (8 * count)).max(1) * 8;
        report::ensure(
            lines.eq(own * count),
            "{} lines are not some eights for each of {} blocks",
            &[&lines, &count],
        );
        own
    });
    let origin = tile.order.arrange([
        peers.index * own_lines.unwrap_or((lines / count).into()),
        0.into(),
    ]);
    let shape = tile.order.arrange([lines / count, length]);
    let boxes = TmaBoxes::new(
        &from.part(origin, shape),
        &tile.part(origin, shape),
        own_lines,
        false,
    );
    boxes
        .inspect_err(|reason| {
            trace::fail(format!(
                "a specialised pipeline copies by TMA, but {reason}"
            ))
        })
        .ok()
}
