//! Merges attentions over different keys, by their LSEs.

use warploom_runtime::lang::{
    AnyView, In, Out, Parameter, Val, block_index, kernel, lane_index, overlap_launch, set_block,
    set_grid,
};

use super::head_lanes::{AllHeads, HeadLanes, THREADS, widened};
use super::params::with_any_heads;
use crate::attention::batch::BatchFlags;
use crate::attention::layer::Layer;
use crate::block::softmax::{max_finite, saturate, zero_if_masked};

/// It takes `out` and `lse`, and then the same for each of its parts.
#[kernel]
pub(super) fn attention_merge(
    #[constant] layer: &Layer,
    #[constant] flags: BatchFlags,
    #[constant] parts: usize,
) {
    let [_, size] = layer.head_dims;
    let declare = |name, is_written| {
        let tensor = AnyView::declare(name, layer.element, 4, is_written);
        with_any_heads(tensor, layer.heads, size, flags.aligned_inputs)
    };
    let out = declare("out", true);
    let lse = Out::<f32, 3>::declare("lse");
    let parts = Vec::from_iter(
        (0..parts).map(|_| (declare("part", false), In::<f32, 3>::declare("part_lse"))),
    );
    let lanes = HeadLanes::new(size, flags.aligned_inputs);
    let heads = AllHeads::of(&out, lanes);
    set_block([THREADS]);
    set_grid([heads.blocks()]);
    let own = heads.of_block(block_index())[0];
    let [batch, token, head] = own.at;
    let columns = lanes.columns();

    // SAFETY: no thread has touched global memory yet.
    unsafe { overlap_launch() };
    let lses = Vec::from_iter(
        parts
            .iter()
            .map(|(_, lse)| lse.load_where([batch, head, token], own.is_present)),
    );
    let outs = Vec::from_iter(
        parts
            .iter()
            .map(|(out, _)| widened(&own.load(out, &columns))),
    );
    let greatest = lses
        .iter()
        .fold(Val::from(f32::NEG_INFINITY), |greatest, &lse| {
            greatest.max(lse)
        });
    let weights = Vec::from_iter(
        lses.iter()
            .map(|&lse| (lse - zero_if_masked(greatest)).fast_exp()),
    );
    let total = weights
        .iter()
        .fold(Val::from(0.0), |total, &weight| total + weight);
    let inverse = total.recip();

    let merged = |column: usize| {
        // A part that saw no key adds nothing, whatever it holds.
        let add = |sum, (out, &weight): (&Vec<Val<f32>>, &Val<f32>)| {
            (weight == 0.0).select(sum, out[column].mul_add(weight * inverse, sum))
        };
        let mean = outs.iter().zip(&weights).fold(Val::from(0.0), add);
        saturate(mean, max_finite(layer.element).into())
    };
    own.store(&out, &columns, (0..columns.len()).map(merged));
    if flags.has_lse && own.is_present && lane_index() % lanes.lanes == 0 {
        lse[[batch, head, token]] = greatest + total.ln();
    }
}
