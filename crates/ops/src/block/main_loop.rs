//! Main loops: how the tiles of one K block are multiplied.

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{Accumulator, Distribution, Factor, SharedTile, Tile, Val, mma_wait};

/// The registers that a thread may have for its accumulator and the partial one that is promoted
/// into it.
const MAX_ACCUMULATOR_REGISTERS: u32 = 192;

/// The body of a [`BlockProduct`](super::BlockProduct)'s loop over K.
pub trait MainLoop<A: Factor, B = A> {
    /// How many places along K each element of B stands for.
    fn packing(&self) -> u32 {
        1
    }

    /// Whether a K block is a single `acc.mma` straight from shared memory, which a warpgroup
    /// leaves in flight. Any other main loop, such as FP8's, must wait for its MMAs before it
    /// returns.
    fn is_single_mma(&self) -> bool {
        false
    }

    /// Adds the product of two tiles to the accumulator, which starts as zeros.
    fn multiply(
        &self,
        acc: &Accumulator<A::Sum>,
        a: &SharedTile<A>,
        b: &SharedTile<B>,
        k_block: KBlock,
    );

    /// Loads what a K block needs from global memory, such as the scales of sums of this distribution.
    fn fetch(&self, _sums: &Distribution, _k_block: KBlock) -> Vec<Val<f32>> {
        Vec::new()
    }

    /// [`Self::multiply`] with what [`Self::fetch`] has loaded. It gives the same for the next K block,
    /// which may be past the last, and so loads that while its MMAs run.
    fn multiply_fetched(
        &self,
        acc: &Accumulator<A::Sum>,
        (a, b): (&SharedTile<A>, &SharedTile<B>),
        k_block: KBlock,
        _fetched: &[Val<f32>],
    ) -> Vec<Val<f32>> {
        self.multiply(acc, a, b, k_block);
        Vec::new()
    }
}

/// Where the tiles of one K block are from.
#[derive(Clone, Copy, Debug)]
pub struct KBlock {
    /// The batch, or the group.
    pub batch: Val<u32>,
    /// The first row of A, and the first column of B.
    pub origin: [Val<u32>; 2],
    /// Which of the blocks along K it is.
    pub index: Val<u32>,
    /// Whether the accumulator is known to be zeros still.
    pub is_first: bool,
}

/// The product of the tiles as they are.
#[derive(Clone, Copy, Debug, Default)]
pub struct Direct {
    /// Whether `f32`s are cut to TF32, for tensor cores.
    pub tf32: bool,
}

impl<T: Factor> MainLoop<T> for Direct {
    fn is_single_mma(&self) -> bool {
        !matches!(T::TYPE, Type::E4M3 | Type::E5M2)
    }

    fn multiply(
        &self,
        acc: &Accumulator<T::Sum>,
        a: &SharedTile<T>,
        b: &SharedTile<T>,
        k_block: KBlock,
    ) {
        let acc = if self.tf32 { &acc.tf32() } else { acc };
        if !MainLoop::<T>::is_single_mma(self) {
            promoted(acc, a, b, |_, _| |sums, partial| sums + partial);
        } else if k_block.is_first {
            acc.set_product(a, b);
        } else {
            acc.mma(a, b);
        }
    }
}

/// FP8 promotion. Tensor cores keep only 14 bits of a sum of 8-bit floats, so each K block is
/// summed in a partial accumulator, which is then added in `f32`.
///
/// It goes by pieces that fit in the registers. During the product of each, `prepare` is given its
/// origin and distribution, and gives the way to add it.
pub(crate) fn promoted<T: Factor, Add: FnOnce(Tile<T::Sum>, Tile<T::Sum>) -> Tile<T::Sum>>(
    acc: &Accumulator<T::Sum>,
    a: &SharedTile<T>,
    b: &SharedTile<T>,
    prepare: impl Fn([u32; 2], &Distribution) -> Add,
) {
    let [rows, columns] = acc.distribution().shape();
    let [_, block_k] = a.shape();
    let height = if acc.is_asynchronous() { 64 } else { rows };
    let registers = (rows + height) * columns / acc.distribution().threads();
    let width = if registers <= MAX_ACCUMULATOR_REGISTERS {
        columns
    } else {
        columns / 2
    };
    for row in (0..rows).step_by(height as usize) {
        for column in (0..columns).step_by(width as usize) {
            let piece = acc.piece([row, column], [height, width]);
            let partial = Accumulator::zeros(piece.distribution());
            partial.set_product(
                &a.part([row, 0], [height, block_k]),
                &b.part([0, column], [block_k, width]),
            );
            let add = prepare([row, column], piece.distribution());
            if acc.is_asynchronous() {
                mma_wait(0);
            }
            piece.set(&add(piece.get(), partial.get()));
        }
    }
}
