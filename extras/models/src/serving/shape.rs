//! The sizes that steps are padded to, so that a few graphs serve them all.

use super::Limits;
use super::scheduler::Row;

/// The sizes of a graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub tokens: usize,
    pub rows: usize,
    /// Whether each row has one token.
    pub is_decode: bool,
}

/// The powers of two up to 8, and then multiples of 8 that are up to a quarter apart.
fn bucket(count: usize) -> usize {
    let power = count.next_power_of_two();
    count.next_multiple_of((power / 8).max(8)).min(power)
}

/// The buckets of all counts from 1 to `most`.
fn buckets(most: usize) -> impl Iterator<Item = usize> {
    let next = move |&count: &usize| (count < most).then(|| bucket(count + 1));
    std::iter::successors(Some(1), next)
}

impl Shape {
    fn decode(limits: Limits, rows: usize) -> Self {
        let rows = bucket(rows).min(limits.texts);
        Self {
            tokens: rows,
            rows,
            is_decode: true,
        }
    }

    fn mixed(limits: Limits, tokens: usize) -> Self {
        let tokens = bucket(tokens.max(16)).min(limits.step_tokens);
        Self {
            tokens,
            rows: tokens.min(limits.texts),
            is_decode: false,
        }
    }

    /// The smallest that holds a step.
    pub fn of(limits: Limits, rows: &[Row]) -> Self {
        match rows.iter().map(|row| row.input.len()).sum() {
            tokens if tokens == rows.len() => Self::decode(limits, tokens),
            tokens => Self::mixed(limits, tokens),
        }
    }

    /// All that a step can have.
    pub fn all(limits: Limits) -> Vec<Self> {
        let decodes = buckets(limits.texts).map(|rows| Self::decode(limits, rows));
        let mixed = buckets(limits.step_tokens).map(|tokens| Self::mixed(limits, tokens));
        let mut all = Vec::from_iter(decodes.chain(mixed));
        all.dedup();
        all
    }
}
