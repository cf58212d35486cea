//! How the [kernel of packed weights](super::packed) multiplies a stage: in 16 bits, or in 8.

use warploom_runtime::lang::{
    Accumulator, Dim, Distribution, Element, Factor, Fragments, Half, In, Parameter, SharedTile,
    Stage, Tile, Val, mma_wait,
};

use crate::block::{MmaGrid, PingPong};
use crate::quantized::{Decoder, PANEL_ROWS, Panels, Span};

/// What a warp multiplies of one stage.
pub(super) struct Step<'a, X> {
    pub(super) grid: MmaGrid,
    pub(super) ping_pong: PingPong,
    pub(super) panels: Panels,
    /// One for each of its panels.
    pub(super) decoders: &'a [Decoder<'a>],
    pub(super) stage: Stage,
    pub(super) span: Span,
    pub(super) x: SharedTile<X>,
}

impl<X: Element> Step<'_, X> {
    /// So many columns of `x`, from a place in the span on, as the instruction's B.
    fn x(&self, offset: u32, columns: u32) -> SharedTile<X> {
        let [tokens, _] = self.x.shape();
        self.x
            .part((0, self.span.first + offset), [tokens, columns])
            .t()
    }

    fn units(&self) -> impl Iterator<Item = u32> {
        (0..self.span.depth).step_by(self.panels.unit() as usize)
    }

    /// Which decoder has a row of an accumulator, and which of that panel's rows it is.
    fn locate(&self, row: u32) -> (usize, u32) {
        let rows = PANEL_ROWS * self.grid.warps_per_accumulator();
        ((row / rows) as usize, row % PANEL_ROWS)
    }
}

/// The type of both factors.
pub(super) trait Factors {
    type X: Element;

    /// The activations, as `[batch, token, column]`.
    fn x(&self) -> &In<Self::X, 3>;

    fn multiply(&self, acc: &Accumulator, step: &Step<Self::X>);

    /// Completes the sums of a batch's tokens, from the `first` on.
    fn finish(&self, _acc: &Accumulator, _batch: Val<u32>, _first: Val<u32>) {}
}

/// The activations as they are, and the weights rounded to their type.
pub(super) struct Halves<T>(pub(super) In<T, 3>);

impl<T: Half> Factors for Halves<T> {
    type X = T;

    fn x(&self) -> &In<T, 3> {
        &self.0
    }

    fn multiply(&self, acc: &Accumulator, step: &Step<T>) {
        let &Step {
            decoders,
            stage,
            span,
            ..
        } = step;
        let shape = [acc.distribution().shape()[0], step.panels.unit()];
        let groups = Vec::from_iter(decoders.iter().map(|it| it.groups::<T>(stage, span)));
        for offset in step.units() {
            let decode = |(it, groups): (&Decoder, _)| it.unit::<T>(stage, span, offset, groups);
            let weights = decoders.iter().zip(&groups).flat_map(decode).collect();
            let weights = Tile::from_values(&step.grid.fragment(shape), weights);
            step.ping_pong.wait();
            acc.mma(&weights, &step.x(offset, shape[1]));
            step.ping_pong.signal_next();
        }
    }
}

/// Activations of 8 bits with a scale for each token, and the weights' codes. Each group is summed by
/// itself, and then scaled and added in `f32`.
pub(super) struct Narrow<Q> {
    x: In<Q, 3>,
    scales: In<f32, 2>,
    /// See [`Codes::per_factor`](crate::quantized::Codes::per_factor).
    per_factor: f32,
}

impl<Q: Element> Narrow<Q> {
    /// Declares what `gemm_quantize` has written, as the kernel's last parameters.
    pub(super) fn declare(batches: Val<u32>, panels: &Panels) -> Self {
        Self {
            x: In::declare("the quantised A")
                .with_extent(0, batches)
                .with_aligned_rows(16),
            scales: In::declare("the scales of A"),
            per_factor: panels.encoding.codes.per_factor(Q::TYPE),
        }
    }
}

impl<Q: Factor> Factors for Narrow<Q> {
    type X = Q;

    fn x(&self) -> &In<Q, 3> {
        &self.x
    }

    fn multiply(&self, acc: &Accumulator, step: &Step<Q>) {
        let &Step {
            decoders,
            stage,
            span,
            ..
        } = step;
        let [rows, _] = acc.distribution().shape();
        let groups = Vec::from_iter(decoders.iter().map(|it| it.narrow_groups(stage, span)));
        let (unit, group) = (step.panels.unit(), groups[0].columns());
        let width = unit.min(group);

        let fragments = Fragments::current();
        let run = fragments.run().max(4);
        let of_unit = match acc.is_asynchronous() {
            true => Distribution::warpgroup_operand([rows, unit], run),
            false => fragments.operand([rows, unit], run),
        };
        let of_rows = acc.distribution().reduced(Dim::Columns);
        let partial = Accumulator::<Q::Sum>::zeros(acc.distribution());
        let add = |scales: Tile<f32>| {
            if acc.is_asynchronous() {
                mma_wait(0);
            }
            let scales = scales.broadcast(acc.distribution());
            acc.set(&partial.get().cast::<f32>().mul_add(&scales, acc.get()));
        };
        // A group is added only when the next one's first codes are decoded, which its MMAs hide.
        let mut unadded = None;
        for offset in step.units() {
            let decode =
                |(it, groups): (&Decoder, _)| it.narrow_unit::<Q>(stage, span, offset, groups);
            let codes = Vec::from_iter(decoders.iter().zip(&groups).map(decode));
            let code = |register| {
                let [row, column] = of_unit.element(0, register);
                let (decoder, row) = step.locate(row);
                let rank = column / (run * fragments.threads_per_row()) * run + column % run;
                codes[decoder][&row][rank as usize]
            };
            let codes = Tile::from_values(
                &of_unit,
                (0..of_unit.elements_per_thread()).map(code).collect(),
            );

            for first in (offset..offset + unit).step_by(width as usize) {
                let piece = codes.piece([0, first - offset], [rows, width]);
                if first.is_multiple_of(group) {
                    unadded.take().into_iter().for_each(add);
                    step.ping_pong.wait();
                }
                partial.mma_or_set(&piece, &step.x(first, width), (first % group > 0).into());
                if !(first + width).is_multiple_of(group) {
                    continue;
                }
                step.ping_pong.signal_next();
                let scale = |register| {
                    let (decoder, row) = step.locate(of_rows.element(0, register)[0]);
                    decoders[decoder].group(&groups[decoder], [row, first])[0].bitcast::<f32>()
                };
                let scales = (0..of_rows.elements_per_thread()).map(scale);
                unadded = Some(Tile::from_values(&of_rows, scales.collect()));
            }
        }
        unadded.into_iter().for_each(add);
    }

    fn finish(&self, acc: &Accumulator, batch: Val<u32>, first: Val<u32>) {
        let tokens = acc.distribution().reduced(Dim::Rows);
        // One A may serve all batches.
        let batch = batch.min(self.scales.shape()[0] - 1);
        let scales = self
            .scales
            .window((batch, first), tokens.shape())
            .load(&tokens);
        acc.set(&(acc.get() * scales.broadcast(acc.distribution()) * self.per_factor));
    }
}
