//! The RMS norm and the rotary embedding of a head that is on its way to a cache, or to attention.

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{AnyView, In, Parameter, Val};

use super::head_lanes::{Column, HeadAt, HeadLanes, dot, widened};
use crate::elementwise::RopeStyle;

/// What a kernel must know of a [`Rotary`](crate::attention::Rotary) while it is traced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::attention) struct RotaryFlags {
    pub(in crate::attention) style: RopeStyle,
    /// Those that turn, of each head.
    pub(in crate::attention) pairs: u32,
    pub(in crate::attention) has_positions: bool,
    pub(in crate::attention) has_norm: bool,
    pub(in crate::attention) has_queries: bool,
}

/// The tensors of a rotary embedding. One that the flags say it lacks is empty.
pub(super) struct Rotation {
    flags: RotaryFlags,
    is_aligned: bool,
    size: usize,
    /// The cosines and the sines.
    tables: [In<f32, 2>; 2],
    positions: In<u32, 2>,
    /// Those of the queries' norm, and of the keys'.
    pub(super) weights: [AnyView; 2],
    epsilon: Val<f32>,
}

impl Rotation {
    /// Adds its parameters to the kernel that is being traced, for heads of this type and size.
    pub(super) fn declare(
        flags: RotaryFlags,
        element: Type,
        size: usize,
        is_aligned: bool,
    ) -> Self {
        let as_vectors = |tensor: AnyView, is_used: bool| match is_aligned && is_used {
            true => tensor.with_aligned_rows(16),
            false => tensor,
        };
        let table = |name| {
            let table = AnyView::declare(name, Type::F32, 2, false);
            as_vectors(table.with_extent(1, flags.pairs.into()), flags.pairs > 0).typed()
        };
        let weight = |name| {
            let len = if flags.has_norm { size as u32 } else { 0 };
            let weight = AnyView::declare(name, element, 1, false);
            as_vectors(weight.with_extent(0, len.into()), flags.has_norm)
        };
        Self {
            flags,
            is_aligned,
            size,
            tables: ["cos", "sin"].map(table),
            positions: In::declare("positions"),
            weights: ["q_weight", "k_weight"].map(weight),
            epsilon: Val::declare("epsilon"),
        }
    }

    /// The position of a new token that has this index in its sequence.
    pub(super) fn position(&self, new: &HeadAt, index: Val<u32>) -> Val<u32> {
        let [batch, token, _] = new.at;
        match self.flags.has_positions {
            true => self.positions.load_where([batch, token], new.is_present),
            false => index,
        }
    }

    /// For each of a lane's columns: the other column of its pair, the index of that pair, and
    /// whether it is the pair's second. Only a column that turns is marked as present.
    fn pairing(&self, columns: &[Column]) -> Vec<(Column, Val<u32>, Val<bool>)> {
        let RotaryFlags { style, pairs, .. } = self.flags;
        // What is worked out once for a vector keeps its accesses one.
        let vector = if self.is_aligned { 8 } else { 1 };
        let pair = |(index, &(column, _)): (usize, &Column)| {
            let within = (index % vector) as u32;
            let (first, _) = columns[index - index % vector];
            let turns = first.lt(2 * pairs);
            match style {
                RopeStyle::Halves => {
                    let is_second = first.ge(pairs);
                    let other = is_second.select(first - pairs, first + pairs);
                    let pair = is_second.select(first - pairs, first);
                    ((other + within, turns), pair + within, is_second)
                }
                RopeStyle::Interleaved if self.is_aligned => {
                    let other = first + (within ^ 1);
                    (
                        (other, turns),
                        first / 2 + within / 2,
                        (within % 2 == 1).into(),
                    )
                }
                RopeStyle::Interleaved => ((column ^ 1, turns), column / 2, (column % 2).eq(1)),
            }
        };
        columns.iter().enumerate().map(pair).collect()
    }

    /// The `values` that a lane has of a head of a tensor, normalised and turned.
    pub(super) fn apply(
        &self,
        (tensor, weight): (&AnyView, &AnyView),
        new: &HeadAt,
        lanes: HeadLanes,
        values: Vec<Val<f32>>,
        position: Val<u32>,
    ) -> Vec<Val<f32>> {
        let columns = lanes.columns();
        let pairing = self.pairing(&columns);
        let inverse_rms = self.flags.has_norm.then(|| {
            let squares = dot(lanes, &values, &values);
            squares
                .mul_add(1.0 / self.size as f32, self.epsilon)
                .fast_rsqrt()
        });
        let normalized = |values: Vec<Val<f32>>, columns: &[Column]| {
            let Some(inverse_rms) = inverse_rms else {
                return values;
            };
            let places = Vec::from_iter(columns.iter().map(|&(at, is_inside)| ([at], is_inside)));
            let weights = widened(&weight.load_many(&places));
            let scale = |(value, weight): (Val<f32>, Val<f32>)| value * inverse_rms * weight;
            values.into_iter().zip(weights).map(scale).collect()
        };
        let own = normalized(values, &columns);

        let has_whole_pairs = self.is_aligned && self.flags.style == RopeStyle::Interleaved;
        let others = if has_whole_pairs {
            (0..own.len()).map(|index| own[index ^ 1]).collect()
        } else {
            // Another lane has just loaded them, so they come from the L1 cache.
            let columns = Vec::from_iter(pairing.iter().map(|&(other, ..)| other));
            normalized(widened(&new.load(tensor, &columns)), &columns)
        };

        let sharing = if has_whole_pairs { 2 } else { 1 };
        let angle =
            |&((_, turns), pair, _): &(Column, _, _)| ([position, pair], new.is_present & turns);
        let angles = Vec::from_iter(pairing.iter().step_by(sharing).map(angle));
        let [cos, sin] = self.tables.each_ref().map(|table| table.load_many(&angles));
        let turn = |(index, &((_, turns), _, is_second)): (usize, &(Column, _, Val<bool>))| {
            let sine_term = others[index] * sin[index / sharing];
            let sine_term = is_second.select(sine_term, -sine_term);
            turns.select(
                own[index].mul_add(cos[index / sharing], sine_term),
                own[index],
            )
        };
        pairing.iter().enumerate().map(turn).collect()
    }
}
