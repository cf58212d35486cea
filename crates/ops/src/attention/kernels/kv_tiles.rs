//! The portable kernel's K or V in shared memory. Only this knows the cache's type, which may be an
//! 8-bit float, so the kernel is compiled once for each type of the queries.

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{
    Accumulator, AnyView, Distribution, Factor, Filling, Float, Fragments, In, MmaOperand, Ring,
    SharedTile, Stage, Tile, Val, block_size, e4m3, e5m2, f16, target, thread_index,
};

use super::paged_kv::KvHead;
use super::pipeline::HeadTiles;
use super::planes;

/// A type that the portable kernel multiplies in.
pub(super) trait Multiplied: Float + Factor<Sum = f32> {}

impl<T: Float + Factor<Sum = f32>> Multiplied for T {}

/// The tiles of K, or of V, for MMAs in `T`.
pub(super) trait KvTiles<T> {
    /// Has the block bring the first two tiles from a key on into the L2 cache.
    fn prefetch(&self, kv: KvHead, first: Val<u32>);

    /// Starts to copy the tile from a key on into a stage.
    fn load(&self, kv: KvHead, first: Val<u32>, stage: &Filling);

    /// A warp's part of a stage.
    fn part(&self, stage: Stage, origin: [Val<u32>; 2], shape: [u32; 2]) -> Box<dyn KvRows<T>>;

    /// A part of a stage in registers, as the B of an MMA.
    fn load_part(&self, stage: Stage, origin: [Val<u32>; 2], shape: [u32; 2]) -> Tile<T>;
}

/// A warp's keys or values in shared memory, which it converts as the B operand of an MMA.
pub(super) trait KvRows<T> {
    /// `S = Q·Kᵀ`.
    fn set_scores(&self, acc_s: &Accumulator, q: MmaOperand<T>);

    /// `O += P·V`. It may leave O's columns [apart](has_columns_apart).
    fn add_weighted(&self, acc_o: &Accumulator, p: &Tile<f32>);
}

/// Adds tiles of a cache to each stage of a ring.
pub(super) fn kv_tiles<T: Multiplied>(
    cache: &AnyView,
    ring: &Ring,
    block_n: u32,
    head_dim: usize,
) -> Box<dyn KvTiles<T>> {
    fn float8_rows<T: Multiplied, C: Float>(tile: SharedTile<C>) -> Box<dyn KvRows<T>> {
        match has_columns_apart(T::TYPE, C::TYPE) {
            true => Box::new(Float8Rows(tile)),
            false => rows(tile),
        }
    }
    match cache.element() {
        Type::E4M3 => {
            Stored::<T, e4m3>::boxed(cache, HeadTiles::new(ring, block_n, head_dim), float8_rows)
        }
        Type::E5M2 => {
            Stored::<T, e5m2>::boxed(cache, HeadTiles::new(ring, block_n, head_dim), float8_rows)
        }
        _ => Stored::<T, T>::boxed(cache, HeadTiles::new(ring, block_n, head_dim), rows),
    }
}

fn rows<T: Multiplied, C: Float>(tile: SharedTile<C>) -> Box<dyn KvRows<T>> {
    match T::TYPE == Type::F32 && target().has_mma(Type::BF16) {
        true => Box::new(SplitRows(tile)),
        false => Box::new(tile),
    }
}

/// A cache of `C`, and its tiles in the same type.
struct Stored<T, C> {
    cache: In<C, 4>,
    tiles: HeadTiles<C>,
    rows: fn(SharedTile<C>) -> Box<dyn KvRows<T>>,
}

impl<T: Multiplied, C: Float> Stored<T, C> {
    fn boxed(
        cache: &AnyView,
        tiles: HeadTiles<C>,
        rows: fn(SharedTile<C>) -> Box<dyn KvRows<T>>,
    ) -> Box<dyn KvTiles<T>> {
        let cache = cache.clone().typed();
        Box::new(Self { cache, tiles, rows })
    }
}

impl<T: Multiplied, C: Float> KvTiles<T> for Stored<T, C> {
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
        (self.rows)(self.tiles.all(stage).part(origin, shape))
    }

    fn load_part(&self, stage: Stage, origin: [Val<u32>; 2], shape: [u32; 2]) -> Tile<T> {
        let part = self.tiles.all(stage).part(origin, shape);
        part.load(&Distribution::warp_fragment_b(shape)).cast()
    }
}

impl<T: Multiplied, C: Float> KvRows<T> for SharedTile<C> {
    fn set_scores(&self, acc_s: &Accumulator, q: MmaOperand<T>) {
        acc_s.mma_converting(q, &self.t(), false);
    }

    fn add_weighted(&self, acc_o: &Accumulator, p: &Tile<f32>) {
        acc_o.mma_converting(&p.cast::<T>(), self, true);
    }
}

/// Those that meet `f32`s, and are multiplied as their [planes].
struct SplitRows<C>(SharedTile<C>);

impl<T: Multiplied, C: Float> KvRows<T> for SplitRows<C> {
    fn set_scores(&self, acc_s: &Accumulator, q: MmaOperand<T>) {
        let shape @ [rows, _] = [acc_s.distribution().shape()[0], 16];
        let columns = |first| match q {
            MmaOperand::Shared(q) => q
                .part([0, first], shape)
                .load(&Distribution::warp_fragment(shape)),
            MmaOperand::Registers(q) => q.piece([0, first], shape),
        };
        let a = |first| planes::split(&columns(first).cast());
        acc_s.set(&planes::product(rows, &a, &self.0.t()));
    }

    fn add_weighted(&self, acc_o: &Accumulator, p: &Tile<f32>) {
        let [rows, keys] = p.shape();
        let [_, columns] = self.0.shape();
        let planes = planes::split(p);
        let a = |first| {
            planes
                .each_ref()
                .map(|plane| plane.piece([0, first], [rows, 16]))
        };
        let width = 16;
        for first in (0..columns).step_by(width as usize) {
            let sums = acc_o.piece([0, first], [rows, width]);
            sums.set(
                &(sums.get() + planes::product(rows, &a, &self.0.part([0, first], [keys, width]))),
            );
        }
    }
}

/// 8-bit floats for `mma.sync` of 16-bit ones, which are loaded in wide pieces.
struct Float8Rows<C>(SharedTile<C>);

impl<T: Multiplied, C: Float> KvRows<T> for Float8Rows<C> {
    fn set_scores(&self, acc_s: &Accumulator, q: MmaOperand<T>) {
        let [keys, all] = self.0.shape();
        let (MmaOperand::Shared(q), true) = (q, suits_long_runs::<T>(C::TYPE, all)) else {
            return self.0.set_scores(acc_s, q);
        };
        let [of_q, _] = acc_s.operands::<e4m3>(all);
        let [_, depth] = of_q.shape();
        for first in (0..all).step_by(depth as usize) {
            let q = q.part([0, first], of_q.shape()).load(&of_q);
            acc_s.mma_converting(&q, &self.0.part([0, first], [keys, depth]).t(), first > 0);
        }
    }

    fn add_weighted(&self, acc_o: &Accumulator, p: &Tile<f32>) {
        let pairs = self.0.bitcast::<f16>();
        let of_b = Distribution::warp_fragment_b(pairs.shape());
        let mut halves = [Vec::new(), Vec::new()];
        for word in pairs.load(&of_b).words() {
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
}

/// Whether O has its even columns first, and then its odd ones. `ldmatrix` transposes only 16-bit
/// elements, so it loads 8-bit values two columns at a time. They and P are multiplied in `f16`, to
/// which one instruction converts a pair.
pub(super) fn has_columns_apart(element: Type, cache: Type) -> bool {
    element.bytes() == 2 && cache.bytes() == 1 && Fragments::current() == Fragments::MMA_SYNC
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

/// Whether a thread takes many neighbours along a head at a time, as an 8-bit K needs for wide loads.
fn suits_long_runs<T: Float>(cache: Type, columns: u32) -> bool {
    has_columns_apart(T::TYPE, cache) && columns.is_multiple_of(32) && target().has_mma(T::TYPE)
}

/// How a warp holds so many columns of Q, for the keys of a cache.
pub(super) fn query_distribution<T: Multiplied>(
    acc_s: &Accumulator,
    cache: Type,
    columns: u32,
) -> Distribution {
    match suits_long_runs::<T>(cache, columns) {
        true => acc_s.whole_a::<e4m3>(columns),
        false => acc_s.whole_a::<T>(columns),
    }
}
