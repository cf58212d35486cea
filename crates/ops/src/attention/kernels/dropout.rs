//! Dropout of P. Its random bits depend only on the seed and on a score's position, so the backward
//! pass draws them again.

use warploom_runtime::lang::{Philox, Tile, Val};

use super::mask::ScoreOrigin;
use super::params::Params;
use super::sequences::Sequence;

/// The dropout of one sequence.
pub(super) struct Dropout {
    /// An element is dropped if its 16 random bits are below this.
    threshold: u32,
    seed: Val<u64>,
    sequence: Val<u32>,
}

impl Dropout {
    pub(super) fn new(params: &Params, sequence: Sequence) -> Self {
        Self {
            threshold: params.layer.dropout_threshold(),
            seed: params.dropout_seed(),
            sequence: sequence.index,
        }
    }

    /// The tile with zeros for what is dropped. The others are scaled up later, with the tile's row
    /// or its output.
    pub(super) fn apply(&self, tile: Tile<f32>, origin: &ScoreOrigin) -> Tile<f32> {
        if self.threshold == 0 {
            return tile;
        }
        let kept = |(&value, at): (&Val<f32>, [Val<u32>; 3])| self.one(value, at);
        let values = tile
            .values()
            .iter()
            .zip(origin.thread_coordinates())
            .map(kept)
            .collect();
        Tile::from_values(tile.distribution(), values)
    }

    /// The same for the element at a head, a query and a key.
    pub(super) fn one(&self, value: Val<f32>, at: [Val<u32>; 3]) -> Val<f32> {
        if self.threshold == 0 {
            value
        } else {
            self.keeps(at).select(value, 0.0)
        }
    }

    /// One draw of Philox has 16 bits for each of two queries and four keys: those that a thread
    /// holds of a 16×16 piece of S. So eight calls share one draw, or four in the transposed S of
    /// the dK/dV kernel.
    fn keeps(&self, [head, query, key]: [Val<u32>; 3]) -> Val<bool> {
        let join = |high: Val<u32>, low: Val<u32>| high.cast::<u64>() << 32 | low.cast::<u64>();
        let stream = Philox::new(self.seed, join(self.sequence, head));
        // A thread's rows differ in bit 3, and its columns in bits 0 and 3.
        let [a, b, c, d] = stream.bits(join(query & !8, key & !9)).0;
        let is_right_half = (key & 8).ne(0);
        let word = (query & 8)
            .ne(0)
            .select(is_right_half.select(d, c), is_right_half.select(b, a));
        (key & 1)
            .ne(0)
            .select(word, word << 16)
            .ge(self.threshold << 16)
    }
}
