//! Combining values among the threads of a row: by shuffles in a warp, and through shared memory across warps and blocks.

use warploom_runtime::lang::{
    InOut, Val, WARP, cluster_rank, shared, sync_block, sync_cluster, thread_index, warp_index, when,
};

use super::kernel::Frame;
use super::values::{select, with_bits};
use super::{Values, Word};

/// How the threads of a row lie in the block.
struct Team {
    /// How many of them a warp has, and how many lanes apart they are.
    lanes: u32,
    spacing: u32,
    /// How many warps of the block they are in.
    warps: u32,
    lane: Val<u32>,
    warp: Val<u32>,
}

impl Team {
    fn of(frame: &Frame) -> Self {
        let geometry = frame.geometry;
        let spacing = if geometry.across_rows { geometry.rows.min(WARP) } else { 1 };
        let lanes = (WARP / spacing).min(geometry.threads);
        Self { lanes, spacing, warps: geometry.threads / lanes, lane: frame.thread % lanes, warp: frame.thread / lanes }
    }

    /// Combines each `count` neighbours among the lanes.
    fn butterfly<V: Values>(&self, count: u32, value: V, combine: &impl Fn(V, V) -> V) -> V {
        (0..count.ilog2())
            .fold(value, |value, bit| combine(value, shuffled(value, |word| word.shuffle_xor(self.spacing << bit))))
    }
}

fn shuffled<V: Values>(values: V, shuffle: impl Fn(Val<u32>) -> Val<u32>) -> V {
    let half = |bits: Val<u64>| shuffle(bits.cast()).cast::<u64>();
    V::from_bits(
        values
            .words()
            .into_iter()
            .map(|Word { bits, ty }| if ty.bytes() < 8 { half(bits) } else { half(bits) | half(bits >> 32) << 32 }),
    )
}

/// Has the row's warps, of all blocks, each post a value, and gives a way to read them.
fn post<V: Values>(frame: &Frame, team: &Team, value: V) -> impl Fn(Val<u32>) -> V {
    let (cluster, side) = (frame.geometry.cluster, frame.side);
    let place = (cluster_rank() * team.warps + team.warp, side);
    let post = |Word { bits, ty }| -> Box<dyn Fn(Val<u32>) -> Val<u64>> {
        with_bits!(ty, Bits => {
            let board: InOut<Bits, 2> = shared([team.warps * cluster, frame.geometry.rows]);
            when(team.lane.lt(cluster), || board.in_block(team.lane % cluster).store(place, bits.cast::<Bits>()));
            Box::new(move |warp| board.load((warp, side)).cast())
        })
    };
    let boards: Vec<_> = value.words().into_iter().map(post).collect();
    sync_cluster();
    move |warp| V::from_bits(boards.iter().map(|read| read(warp)))
}

/// The combination of the values of the row's threads in this warp.
pub(super) fn within_warp<V: Values>(frame: &Frame, value: V, combine: &impl Fn(V, V) -> V) -> V {
    let team = Team::of(frame);
    team.butterfly(team.lanes, value, combine)
}

/// The combination of one value from each of the row's warps, unless it has only one.
pub(super) fn across_warps<V: Values>(frame: &Frame, of_warp: V, combine: &impl Fn(V, V) -> V) -> Option<V> {
    let team = Team::of(frame);
    let warps = team.warps * frame.geometry.cluster;
    (warps > 1).then(|| {
        let (read, readers) = (post(frame, &team, of_warp), team.lanes.min(1 << warps.trailing_zeros()));
        let first = team.lane % readers;
        let share = (1..warps / readers).fold(read(first), |total, turn| combine(total, read(first + turn * readers)));
        team.butterfly(readers, share, combine)
    })
}

/// Whether a condition holds for any row that shares a shuffle or a barrier with this one.
pub(super) fn any_row(frame: &Frame, condition: Val<bool>) -> Val<bool> {
    let geometry = frame.geometry;
    let (of_warp, warps) = (condition.warp_any(), (geometry.threads * geometry.rows).div_ceil(WARP));
    // The warps of one row end a reduction in the same way, and so agree.
    if geometry.rows == 1 || Team::of(frame).warps * geometry.cluster == 1 {
        return of_warp;
    }
    // The blocks of a cluster have the same rows, and agree likewise.
    let board: InOut<u32> = shared([warps]);
    when((thread_index() % WARP).eq(0), || board.store(warp_index(), of_warp.cast::<u32>()));
    sync_block();
    board.load(thread_index() % WARP % warps).ne(0).warp_any()
}

/// The combination of the values of the row's earlier threads, and of all. It may be called in a loop.
pub(super) fn scan<V: Values>(frame: &Frame, value: V, identity: V, combine: &impl Fn(V, V) -> V) -> (V, V) {
    let team = Team::of(frame);
    let earlier = |value, distance: u32| {
        select(team.lane.ge(distance), shuffled(value, |word| word.shuffle_up(distance * team.spacing)), identity)
    };
    let through = (0..team.lanes.ilog2()).fold(value, |value, bit| combine(earlier(value, 1 << bit), value));
    let before = if team.lanes > 1 { earlier(through, 1) } else { identity };
    let of_warp = team.butterfly(team.lanes, value, combine);
    if team.warps == 1 {
        return (before, of_warp);
    }
    let read = post(frame, &team, of_warp);
    let (before_warp, total) = (0..team.warps).fold((identity, identity), |(before, total), warp| {
        (select(team.warp.eq(warp), total, before), combine(total, read(warp.into())))
    });
    finish(frame);
    (combine(before_warp, before), total)
}

/// Waits until all have read what was posted, so that a loop's next turn can post again.
pub(super) fn finish(frame: &Frame) {
    if Team::of(frame).warps * frame.geometry.cluster > 1 {
        sync_cluster();
    }
}
