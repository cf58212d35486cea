//! How the threads of a block or a cluster go through a row of logits.

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{AnyView, Block, Val, Var, WARP, device, unroll};

use super::ITEMS;

/// The vectors that a thread loads at a time. With more it would spill.
const VECTORS: u32 = 3;

/// The greatest of a number and those of some others that are not NaN.
pub(super) fn greatest(first: Val<f32>, others: &[Val<f32>]) -> Val<f32> {
    others
        .iter()
        .fold(first, |most, &other| other.gt(most).select(other, most))
}

/// One row of logits, and the threads that share it. Each warp has a run of consecutive tokens.
#[derive(Clone, Copy)]
pub(super) struct Row<'a> {
    logits: &'a AnyView,
    index: Val<u32>,
    pub(super) len: Val<u32>,
    pub(super) block: Block,
    /// The logits of one load.
    vector: u32,
    /// The tokens of each thread, and the first of its warp.
    share: Val<u32>,
    first: Val<u32>,
    /// Whether a lane's tokens are consecutive too. If not, the lanes take vectors in turn, and their
    /// loads coalesce.
    is_blocked: bool,
}

impl<'a> Row<'a> {
    pub(super) fn new(
        logits: &'a AnyView,
        index: Val<u32>,
        len: Val<u32>,
        block: Block,
        vector: u32,
    ) -> Self {
        let share = len.div_ceil(block.threads() * vector) * vector;
        let first = block.thread() / WARP * WARP * share;
        Self {
            logits,
            index,
            len,
            block,
            vector,
            share,
            first,
            is_blocked: false,
        }
    }

    /// The same with each lane's tokens consecutive.
    pub(super) fn blocked(self) -> Self {
        Self {
            is_blocked: true,
            ..self
        }
    }

    /// Visits each of this thread's tokens, with its logit.
    pub(super) fn each(self, visit: &dyn Fn(Val<u32>, Val<f32>)) {
        self.each_vector(|start, logits| {
            (0u32..)
                .zip(logits)
                .for_each(|(offset, &logit)| visit(start + offset, logit));
        });
    }

    /// The same a load at a time, with its first token.
    #[device]
    pub(super) fn each_vector(self, visit: impl Fn(Val<u32>, &[Val<f32>])) {
        let lane = self.block.warp().lane();
        let (own, step) = match self.is_blocked {
            true => (self.first + lane * self.share, 1),
            false => (self.first + lane * self.vector, WARP),
        };
        let end = (own + self.share * step).min(self.len);
        let span = step * self.vector;
        let loads = if self.vector == 1 { ITEMS / 2 } else { VECTORS };
        for first in (own..end).step_by(span * loads) {
            let starts = (0..loads).map(|load| first + load * span);
            let vectors = starts.map(|start| {
                (
                    start,
                    self.logits.load_padded(&[self.index, start], self.vector),
                )
            });
            for (start, logits) in unroll(Vec::from_iter(vectors)) {
                if start < end {
                    let widened = logits.iter().map(|logit| logit.cast(Type::F32).typed());
                    visit(start, &Vec::from_iter(widened));
                }
            }
        }
    }

    /// This thread's greatest logit that is not NaN.
    #[device]
    pub(super) fn own_greatest(self) -> Val<f32> {
        let own = Var::new(f32::NEG_INFINITY);
        self.each_vector(|_, logits| own = greatest(own.get(), logits));
        own.get()
    }

    /// The first token with this logit, or 0 if there is none.
    #[device]
    pub(super) fn first_of(self, wanted: Val<f32>) -> Val<u32> {
        let own = Var::new(u32::MAX);
        self.each(&|token, logit| own = (logit == wanted).select(token.min(own), own));
        let first = self.block.reduce(own.get(), Val::min);
        (first == u32::MAX).select(0, first)
    }
}
