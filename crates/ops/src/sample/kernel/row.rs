//! How the threads of a block or a cluster go through a row of logits.

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{AnyVal, AnyView, Block, Val, Var, WARP, device, unroll};

use crate::operand::VECTOR_BYTES;

/// A thread's vectors go to so many *pieces* in turn. It loads one of each at a time to find their
/// greatest logits.
pub(super) const PIECES: u32 = 8;
/// The vectors that it loads at a time in any other pass. With more it would spill.
const VECTORS: u32 = 3;

/// It is given some consecutive logits, and the first one's token.
type Visit<'a> = &'a dyn Fn(Val<u32>, &[Val<f32>]);

/// The greatest of a number and those of some others that are not NaN.
pub(super) fn greatest(first: Val<f32>, others: &[Val<f32>]) -> Val<f32> {
    others
        .iter()
        .fold(first, |most, &other| other.gt(most).select(other, most))
}

fn widened(logits: &[AnyVal]) -> Vec<Val<f32>> {
    Vec::from_iter(logits.iter().map(|logit| logit.cast(Type::F32).typed()))
}

/// One row of logits, and the threads that share it. Each warp has a run of consecutive tokens.
#[derive(Clone)]
pub(super) struct Row {
    logits: AnyView,
    /// Those in aligned vectors, and how many come before them.
    middle: AnyView,
    head: Val<u32>,
    pub(super) block: Block,
    /// The logits of one load.
    vector: u32,
    /// How many of the middle each thread has.
    share: Val<u32>,
    /// Whether a lane's tokens are consecutive too. If not, the lanes take vectors in turn, and their
    /// loads coalesce.
    is_blocked: bool,
}

impl Row {
    pub(super) fn new(logits: AnyView, is_contiguous: bool, block: Block) -> Self {
        let ((head, middle), vector) = match is_contiguous {
            true => (
                logits.align_to(VECTOR_BYTES),
                VECTOR_BYTES / logits.element().bytes(),
            ),
            false => ((0.into(), logits.clone()), 1),
        };
        Self {
            share: middle.shape()[0].div_ceil(block.threads() * vector) * vector,
            logits,
            middle,
            head,
            block,
            vector,
            is_blocked: false,
        }
    }

    pub(super) fn len(&self) -> Val<u32> {
        self.logits.shape()[0]
    }

    /// The same with each lane's tokens consecutive.
    pub(super) fn blocked(&self) -> Self {
        Self {
            is_blocked: true,
            ..self.clone()
        }
    }

    /// Visits each of this thread's tokens in order, with its logit.
    pub(super) fn each(&self, visit: &dyn Fn(Val<u32>, Val<f32>)) {
        let of_vector = |first: Val<u32>, logits: &[Val<f32>]| {
            for (offset, &logit) in (0u32..).zip(logits) {
                visit(first + offset, logit);
            }
        };
        let loads = if self.vector == 1 { PIECES } else { VECTORS };
        self.each_at_end(false, &of_vector);
        self.each_vector(0.into(), 1, &vec![&of_vector as Visit; loads as usize]);
        self.each_at_end(true, &of_vector);
    }

    /// Visits the vectors of one of this thread's pieces. The row's ends belong to the first.
    #[device]
    pub(super) fn each_of_piece(&self, piece: Val<u32>, visit: Visit) {
        self.each_vector(piece, PIECES, &[visit; VECTORS as usize]);
        if piece == 0 {
            self.each_at_end(false, visit);
            self.each_at_end(true, visit);
        }
    }

    /// The first warp has the tokens before the middle, and the last those after it.
    #[device]
    fn each_at_end(&self, is_tail: bool, visit: Visit) {
        if self.vector == 1 {
            return;
        }
        let (start, end, last_lane, warp) = match is_tail {
            false => (0.into(), self.head, 0, 0),
            true => (
                self.head + self.middle.shape()[0],
                self.len(),
                WARP - 1,
                self.block.warps() - 1,
            ),
        };
        let lane = self.block.warp().lane();
        let visit_one = |token| visit(token, &widened(&self.logits.load_padded(&[token], 1)));
        if self.block.thread() / WARP != warp {
            return;
        }
        if self.is_blocked {
            for token in (lane == last_lane).select(start, end)..end {
                visit_one(token);
            }
        } else if start + lane < end {
            visit_one(start + lane);
        }
    }

    /// Visits every `nth` of this thread's vectors, from one on. It loads one for each visitor at a time.
    #[device]
    fn each_vector(&self, from: Val<u32>, nth: u32, visitors: &[Visit]) {
        let lane = self.block.warp().lane();
        let of_warp = self.block.thread() / WARP * WARP * self.share;
        let (own, step) = match self.is_blocked {
            true => (of_warp + lane * self.share, 1),
            false => (of_warp + lane * self.vector, WARP),
        };
        let end = (own + self.share * step).min(self.middle.shape()[0]);
        let span = step * self.vector;
        let loads = visitors.len() as u32;
        for first in (own + from * span..end).step_by(span * nth * loads) {
            let load = |index: u32| {
                let start = first + index * nth * span;
                let at = (start < end).select(start, 0u32.wrapping_sub(self.vector));
                (start, self.middle.load_padded(&[at], self.vector))
            };
            let vectors = Vec::from_iter((0..loads).map(load));
            for ((start, logits), visit) in unroll(vectors.into_iter().zip(visitors)) {
                if start < end {
                    visit(self.head + start, &widened(&logits));
                }
            }
        }
    }

    /// The greatest logit, NaN aside, of each of this thread's pieces.
    pub(super) fn greatest_of_pieces(&self) -> Vec<Val<f32>> {
        let pieces = Vec::from_iter((0..PIECES).map(|_| Var::new(f32::NEG_INFINITY)));
        let raisers =
            Vec::from_iter(pieces.iter().map(|piece| {
                move |_, logits: &[Val<f32>]| piece.set(greatest(piece.get(), logits))
            }));
        let visitors = Vec::from_iter(raisers.iter().map(|raise| raise as Visit));
        self.each_vector(0.into(), 1, &visitors);
        self.each_at_end(false, visitors[0]);
        self.each_at_end(true, visitors[0]);
        pieces.iter().map(Var::get).collect()
    }

    /// The first token with this logit, or 0 if there is none.
    #[device]
    pub(super) fn first_of(&self, wanted: Val<f32>, pieces: &[Val<f32>]) -> Val<u32> {
        let own = Var::new(u32::MAX);
        each_piece(pieces, &|logit| logit == wanted, &|piece| {
            self.each_of_piece(piece, &|first, logits| {
                for (offset, &logit) in unroll((0u32..).zip(logits)) {
                    own = (logit == wanted).select((first + offset).min(own), own);
                }
            });
        });
        let first = self.block.reduce(own.get(), Val::min);
        (first == u32::MAX).select(0, first)
    }
}

/// Visits the numbers of those of a thread's pieces whose greatest logits are wanted.
#[device]
pub(super) fn each_piece(
    pieces: &[Val<f32>],
    is_wanted: &dyn Fn(Val<f32>) -> Val<bool>,
    visit: &dyn Fn(Val<u32>),
) {
    let with_piece = |bits: Val<u32>, &logit: &Val<f32>| bits << 1 | is_wanted(logit).cast::<u32>();
    let wanted = Var::new(pieces.iter().rfold(0.into(), with_piece));
    while wanted != 0 {
        visit(wanted.get().trailing_zeros());
        wanted &= wanted - 1;
    }
}
