//! The closures that change and hide scores, as a kernel calls them.

use std::sync::Arc;

use warploom_runtime::lang::Val;

use super::{Position, Score};

pub(super) type Change<I> = Arc<dyn Fn(Score, &Position, &I) -> Score + Send + Sync>;
pub(super) type Filter<I> = Arc<dyn Fn(&Position, &I) -> Val<bool> + Send + Sync>;

/// All of an attention's closures, with their inputs bound.
pub(super) trait Closures {
    /// FlexAttention's `score_mod`. The derivative is by the score after the change with this index,
    /// or else by the scaled product.
    fn change(&self, score: Score, at: &Position, by: Option<usize>) -> Score;

    /// FlexAttention's `mask_mod`.
    fn is_visible(&self, at: &Position) -> Val<bool>;
}

pub(super) struct Bound<I> {
    pub(super) changes: Vec<Change<I>>,
    pub(super) filters: Vec<Filter<I>>,
    pub(super) inputs: I,
}

impl<I> Closures for Bound<I> {
    fn change(&self, mut score: Score, at: &Position, by: Option<usize>) -> Score {
        for (index, change) in self.changes.iter().enumerate() {
            score = change(score, at, &self.inputs);
            if by == Some(index) {
                score.slope = 1.0.into();
            }
        }
        score
    }

    fn is_visible(&self, at: &Position) -> Val<bool> {
        let verdicts = self.filters.iter().map(|filter| filter(at, &self.inputs));
        verdicts.fold(Val::from(true), |all, is_visible| all & is_visible)
    }
}
