//! The portable kernel's K or V in shared memory. Only this knows the cache's type, which may be an
//! 8-bit float, so the kernel is compiled once for each type of the queries.

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{
    Accumulator, AnyView, Distribution, Filling, Float, Fragments, Half, In, MmaOperand, Ring,
    SharedTile, Stage, Tile, Val, block_size, e4m3, e5m2, f16, target, thread_index,
};

use super::paged_kv::KvHead;
use super::pipeline::HeadTiles;

/// The tiles of K, or of V, for MMAs in `T`.
pub(super) trait KvTiles<T> {
    /// Has the block bring the first two tiles from a key on into the L2 cache.
    fn prefetch(&self, kv: KvHead, first: Val<u32>);

    /// Starts to copy the tile from a key on into a stage.
    fn load(&self, kv: KvHead, first: Val<u32>, stage: &Filling);

    fn part(&self, stage: Stage, origin: [Val<u32>; 2], shape: [u32; 2]) -> Box<dyn KvRows<T>>;
}

/// A warp's keys or values in shared memory, which it converts to `T` as the B operand of an MMA.
pub(super) trait KvRows<T> {
    /// `S = Q·Kᵀ`.
    fn set_scores(&self, acc_s: &Accumulator, q: MmaOperand<T>);

    /// `O += P·V`. It may leave O's columns [apart](has_columns_apart).
    fn add_weighted(&self, acc_o: &Accumulator, p: &Tile<f32>);

    /// So many of their columns, from the `first`.
    fn load(&self, first: u32, columns: u32) -> Tile<T>;
}

/// Whether O has its even columns first, and then its odd ones. `ldmatrix` transposes only 16-bit
/// elements, so it loads 8-bit values two columns at a time. They and P are multiplied in `f16`, to
/// which one instruction converts a pair.
pub(super) fn has_columns_apart(cache: Type) -> bool {
    cache.bytes() == 1 && Fragments::current() == Fragments::MMA_SYNC
}

/// Whether a thread takes many neighbours along a head at a time, as an 8-bit K needs for wide loads.
fn suits_wide_runs<T: Half>(cache: Type, columns: u32) -> bool {
    has_columns_apart(cache) && columns.is_multiple_of(32) && target().has_mma(T::TYPE)
}

/// How a warp holds so many columns of Q, for the keys of a cache.
pub(super) fn query_distribution<T: Half>(
    acc_s: &Accumulator,
    cache: Type,
    columns: u32,
) -> Distribution {
    match suits_wide_runs::<T>(cache, columns) {
        true => acc_s.whole_a::<e4m3>(columns),
        false => acc_s.whole_a::<T>(columns),
    }
}

/// Such an O with its columns in order. No element moves, and a thread then has four neighbours.
pub(super) fn interleaved(o: &Tile<f32>) -> Tile<f32> {
    let shape @ [rows, columns] = o.shape();
    let [even, odd] = [0, 1].map(|half| o.piece([0, half * columns / 2], [rows, columns / 2]));
    let pairs = even.values().iter().zip(odd.values());
    let by_fours = Distribution::warp_operand([16, 16], 4).fill(shape);
    Tile::from_values(
        &by_fours,
        pairs.flat_map(|(&even, &odd)| [even, odd]).collect(),
    )
}

/// Adds tiles of a cache to each stage of a ring.
pub(super) fn kv_tiles<T: Half>(
    cache: &AnyView,
    ring: &Ring,
    block_n: u32,
    head_dim: usize,
) -> Box<dyn KvTiles<T>> {
    match cache.element() {
        Type::E4M3 => Box::new(Stored::<e4m3>::new(cache, ring, block_n, head_dim)),
        Type::E5M2 => Box::new(Stored::<e5m2>::new(cache, ring, block_n, head_dim)),
        _ => Box::new(Stored::<T>::new(cache, ring, block_n, head_dim)),
    }
}

/// A cache of `C`, and its tiles in the same type.
struct Stored<C> {
    cache: In<C, 4>,
    tiles: HeadTiles<C>,
}

impl<C: Float> Stored<C> {
    fn new(cache: &AnyView, ring: &Ring, block_n: u32, head_dim: usize) -> Self {
        Self {
            cache: cache.clone().typed(),
            tiles: HeadTiles::new(ring, block_n, head_dim),
        }
    }
}

impl<T: Half, C: Float> KvTiles<T> for Stored<C> {
    fn prefetch(&self, kv: KvHead, first: Val<u32>) {
        let [block_n, columns] = self.tiles.shape;
        kv.tile(&self.cache, first, [2 * block_n, columns])
            .prefetch(thread_index(), block_size());
    }

    fn load(&self, kv: KvHead, first: Val<u32>, stage: &Filling) {
        stage.copy(
            &kv.tile(&self.cache, first, self.tiles.shape),
            &self.tiles.staged,
        );
    }

    fn part(&self, stage: Stage, origin: [Val<u32>; 2], shape: [u32; 2]) -> Box<dyn KvRows<T>> {
        Box::new(self.tiles.all(stage).part(origin, shape))
    }
}

impl<T: Half, C: Float> KvRows<T> for SharedTile<C> {
    fn set_scores(&self, acc_s: &Accumulator, q: MmaOperand<T>) {
        let [keys, all] = self.shape();
        let (MmaOperand::Shared(q), true) = (q, suits_wide_runs::<T>(C::TYPE, all)) else {
            return acc_s.mma_converting(q, &self.t(), false);
        };
        let [of_q, _] = acc_s.operands::<e4m3>(all);
        let [_, depth] = of_q.shape();
        for first in (0..all).step_by(depth as usize) {
            let k = SharedTile::part(self, [0, first], [keys, depth]);
            acc_s.mma_converting(
                &q.part([0, first], of_q.shape()).load(&of_q),
                &k.t(),
                first > 0,
            );
        }
    }

    fn add_weighted(&self, acc_o: &Accumulator, p: &Tile<f32>) {
        if !has_columns_apart(C::TYPE) {
            return acc_o.mma_converting(&p.cast::<T>(), self, true);
        }
        let pairs = self.bitcast::<f16>();
        let of_b = Distribution::warp_fragment_b(pairs.shape());
        let mut halves = [Vec::new(), Vec::new()];
        for word in SharedTile::load(&pairs, &of_b).words() {
            // From two columns of each of two keys, to two keys of each column.
            let word = word.permute_bytes(0, 0x3120);
            let bytes = Tile::<C>::from_words(&Distribution::per_thread([2, 2]), vec![word]);
            for (half, keys) in halves.iter_mut().zip(bytes.values().chunks(2)) {
                half.extend(keys);
            }
        }
        let shape @ [_, columns] = [p.shape()[0], pairs.shape()[1]];
        let p = p.cast::<f16>();
        for (half, values) in (0..).zip(halves) {
            let v = Tile::<C>::from_values(&of_b, values).cast::<f16>();
            acc_o.piece([0, half * columns], shape).mma(&p, &v);
        }
    }

    fn load(&self, first: u32, columns: u32) -> Tile<T> {
        let part = SharedTile::part(self, [0, first], [self.shape()[0], columns]);
        SharedTile::load(&part, &Distribution::warp_fragment_b(part.shape())).cast()
    }
}
