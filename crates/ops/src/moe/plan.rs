//! A mixture of experts on a device.

use std::sync::{Mutex, PoisonError};

use warploom_runtime::lang::{Float, Half, In, Out};
use warploom_runtime::{Arguments, Device, Kernel, Result, Stream, Tensor, TensorView, TensorViewMut, ensure};

use super::Moe;
use super::kernels::{moe_combine, moe_gather, moe_route, moe_sort};
use super::problem::NAME;
use crate::gemm::{Gemm, GroupedPlan, epilogue};

/// The most slots, so that each kernel's grid fits.
const MAX_SLOTS: usize = 1 << 24;

/// The weights of all the experts, each laid out as a linear layer's.
#[derive(Clone, Copy, Debug)]
pub struct Experts<'a, T> {
    /// `[experts, 2 · hidden, width]`: the gate's rows, and then those of the projection that it gates.
    pub gate_up: TensorView<'a, T, 3>,
    /// `[experts, width, hidden]`.
    pub down: TensorView<'a, T, 3>,
}

type Gather<T> = Kernel<(In<T, 2>, In<u32, 2>, Out<T, 2>)>;
type Combine<T> = Kernel<(In<T, 2>, In<u32, 2>, In<f32, 2>, Out<T, 2>)>;

/// A [`Moe`] of `T`s, with logits of `L`, that is ready to run. All that depends on the routing stays on the device, so a
/// graph of one run replays with other tokens.
#[derive(Debug)]
pub struct Plan<T: Half, L = f32> {
    moe: Moe,
    route: Kernel<(In<L, 2>, Out<u32, 2>, Out<f32, 2>)>,
    sort: Kernel<(In<u32>, Out<u32>, Out<u32>)>,
    /// For any tokens, and for aligned ones.
    gather: [Gather<T>; 2],
    combine: [Combine<T>; 2],
    gate_up: GroupedPlan<T>,
    down: GroupedPlan<T>,
    /// They grow to the largest run so far. Runs on different streams take turns at them.
    between: Mutex<Option<Between<T>>>,
}

/// The results between the kernels, with room for some tokens.
#[derive(Debug)]
struct Between<T> {
    experts: Tensor<u32, 2>,
    weights: Tensor<f32, 2>,
    rows: Tensor<u32, 2>,
    sizes: Tensor<u32>,
    /// The tokens by expert, and later the experts' results.
    sorted: Tensor<T, 2>,
    hidden: Tensor<T, 2>,
}

impl<T: Half, L: Float> Plan<T, L> {
    pub(super) fn new(moe: Moe, device: &Device) -> Result<Self> {
        let (Moe { width, hidden, .. }, chosen) = (moe, moe.chosen as u32);
        let gate_up = Gemm::<T>::linear(hidden.saturating_mul(2), width).epilogue(epilogue::gated(moe.activation));
        Ok(Self {
            moe,
            gate_up: gate_up.build_grouped(device)?,
            down: Gemm::linear(width, hidden).build_grouped(device)?,
            route: moe_route::compile(device, moe)?,
            sort: moe_sort::compile(device)?,
            gather: [moe_gather::compile(device, chosen, false)?, moe_gather::compile(device, chosen, true)?],
            combine: [moe_combine::compile(device, chosen, false)?, moe_combine::compile(device, chosen, true)?],
            between: Mutex::default(),
        })
    }

    fn with_room(
        &self,
        stream: &Stream,
        tokens: usize,
        work: impl FnOnce(&mut Between<T>) -> Result<()>,
    ) -> Result<()> {
        let (Moe { experts, chosen, width, hidden, .. }, most) = (self.moe, MAX_SLOTS / self.moe.chosen);
        ensure!(tokens <= most, NAME, "there are {tokens} tokens, and the limit is {most}");
        work(match &mut *self.between.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(between) if between.rows.shape()[0] >= tokens => between,
            slot => slot.insert(Between {
                experts: stream.alloc([tokens, chosen])?,
                weights: stream.alloc([tokens, chosen])?,
                rows: stream.alloc([tokens, chosen])?,
                sizes: stream.alloc([experts])?,
                sorted: stream.alloc([tokens * chosen, width])?,
                hidden: stream.alloc([tokens * chosen, hidden])?,
            }),
        })
    }

    /// Compiles every kernel and reserves the workspace for up to `max_tokens` tokens, with dense weights. After it such
    /// a run does not compile, allocate or synchronise.
    pub fn warm(&self, stream: &Stream, max_tokens: usize) -> Result<()> {
        self.with_room(stream, max_tokens, |_| Ok(()))?;
        [&self.gate_up, &self.down]
            .iter()
            .try_for_each(|plan| plan.warm(stream, self.moe.experts, max_tokens * self.moe.chosen))
    }

    /// Puts a run on a stream. `x` and `out` are `[tokens, width]`, and the router's `logits` are `[tokens, experts]`.
    pub fn run<'a>(
        &self,
        stream: &Stream,
        x: impl Into<TensorView<'a, T, 2>>,
        logits: impl Into<TensorView<'a, L, 2>>,
        weights: Experts<T>,
        out: impl Into<TensorViewMut<'a, T, 2>>,
    ) -> Result<()> {
        let (Moe { experts, chosen, width, hidden, .. }, x, logits, out) =
            (self.moe, x.into(), logits.into(), out.into());
        let ([tokens, _], Experts { gate_up, down }) = (x.shape(), weights);
        let shapes: [(&str, &[usize], &[usize]); 5] = [
            ("x", &x.shape(), &[tokens, width]),
            ("the tensor of logits", &logits.shape(), &[tokens, experts]),
            ("gate_up", &gate_up.shape(), &[experts, 2 * hidden, width]),
            ("down", &down.shape(), &[experts, width, hidden]),
            ("the output", &out.shape(), &[tokens, width]),
        ];
        for (name, given, wanted) in shapes {
            ensure!(given == wanted, NAME, "{name} has shape {given:?}, and must have {wanted:?}");
        }
        let is_aligned =
            |view| usize::from(Arguments::<In<T, 2>>::new(view).tensors().all(|it| it.has_aligned_rows(16)));
        let (gather, combine, slots) =
            (&self.gather[is_aligned(x)], &self.combine[is_aligned(out.view())], tokens.saturating_mul(chosen));

        self.with_room(stream, tokens, |Between { experts, weights, rows, sizes, sorted, hidden }| {
            let (mut experts, mut weights, mut rows) = (
                experts.view_mut().slice(0, ..tokens)?,
                weights.view_mut().slice(0, ..tokens)?,
                rows.view_mut().slice(0, ..tokens)?,
            );
            let (mut sorted, mut hidden) = (sorted.view_mut().slice(0, ..slots)?, hidden.view_mut().slice(0, ..slots)?);
            self.route.launch(stream, logits, experts.view_mut(), weights.view_mut())?;
            self.sort.launch(
                stream,
                experts.view().reshape([slots])?,
                &mut *sizes,
                rows.view_mut().reshape([slots])?,
            )?;
            gather.launch(stream, x, rows.view(), sorted.view_mut())?;
            self.gate_up.run(stream, sorted.view(), gate_up, &*sizes, (), hidden.view_mut())?;
            self.down.run(stream, hidden.view(), down, &*sizes, (), sorted.view_mut())?;
            combine.launch(stream, sorted.view(), rows.view(), weights.view(), out)
        })
    }
}
