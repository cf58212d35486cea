//! A mixture of experts on a device.

use warploom_runtime::lang::{Element, Float, Half, In, Out};
use warploom_runtime::{Arguments, Device, Kernel, Result, Stream, TensorView, TensorViewMut, ensure};

use super::Moe;
use super::kernels::{moe_combine, moe_gather, moe_route, moe_sort};
use super::problem::NAME;
use crate::gemm::{Config, Gemm, GroupedPlan, Matrices, Scratch, epilogue};
use crate::tuning::Ranked;
use crate::workspace::Workspace;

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
    workspace: Workspace,
}

/// The results between the kernels.
struct Between<'a, T> {
    experts: TensorViewMut<'a, u32, 2>,
    weights: TensorViewMut<'a, f32, 2>,
    rows: TensorViewMut<'a, u32, 2>,
    sizes: TensorViewMut<'a, u32>,
    /// The tokens by expert, and later the experts' results.
    sorted: TensorViewMut<'a, T, 2>,
    hidden: TensorViewMut<'a, T, 2>,
}

impl<'a, T: Half> Between<'a, T> {
    fn bytes(Moe { experts, chosen, width, hidden, .. }: Moe, tokens: usize) -> Result<usize> {
        let most = MAX_SLOTS / chosen;
        ensure!(tokens <= most, NAME, "there are {tokens} tokens, and the limit is {most}");
        let [sorted, hidden] = [width, hidden].map(|columns| Scratch::bytes::<T>(&[tokens, chosen, columns]));
        Ok(3 * Scratch::bytes::<u32>(&[tokens, chosen]) + Scratch::bytes::<u32>(&[experts]) + sorted + hidden)
    }

    fn new(
        Moe { experts, chosen, width, hidden, .. }: Moe,
        tokens: usize,
        bytes: TensorViewMut<'a, u8>,
    ) -> Result<Self> {
        let (experts_of_slots, rest) = take(bytes, [tokens, chosen])?;
        let (weights, rest) = take(rest, [tokens, chosen])?;
        let (rows, rest) = take(rest, [tokens, chosen])?;
        let (sizes, rest) = take(rest, [experts])?;
        let (sorted, rest) = take(rest, [tokens * chosen, width])?;
        let (hidden, _) = take(rest, [tokens * chosen, hidden])?;
        Ok(Self { experts: experts_of_slots, weights, rows, sizes, sorted, hidden })
    }
}

/// A dense tensor from the start of some bytes, and those after it.
fn take<T: Element, const R: usize>(
    bytes: TensorViewMut<u8>,
    shape: [usize; R],
) -> Result<(TensorViewMut<T, R>, TensorViewMut<u8>)> {
    let [own, rest] = bytes.split_at(0, Scratch::bytes::<T>(&shape))?;
    Ok((own.cast()?.slice(0, ..shape.iter().product::<usize>())?.reshape(shape)?, rest))
}

/// Which of a pair of kernels takes these tokens.
fn is_aligned<T: Half>(tokens: TensorView<T, 2>) -> usize {
    Arguments::<In<T, 2>>::new(tokens).tensors().all(|tensor| tensor.has_aligned_rows(16)).into()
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
            workspace: Workspace::default(),
        })
    }

    /// Compiles every kernel and reserves the workspace for up to `max_tokens` tokens, with dense weights. After it such
    /// a run does not compile, allocate or synchronise, until a graph takes the workspace for its own.
    pub fn warm(&self, stream: &Stream, max_tokens: usize) -> Result<()> {
        self.workspace.lend(stream, Between::<T>::bytes(self.moe, max_tokens)?, |_| Ok(()))?;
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
        self.launch(stream, x.into(), logits.into(), weights, out.into(), None)
    }

    /// [`Self::run`] with the caller's workspace: dense, aligned to 16 bytes, and [long enough](Self::workspace_len).
    pub fn run_in<'a>(
        &self,
        workspace: impl Into<TensorViewMut<'a, u8>>,
        stream: &Stream,
        x: impl Into<TensorView<'a, T, 2>>,
        logits: impl Into<TensorView<'a, L, 2>>,
        weights: Experts<T>,
        out: impl Into<TensorViewMut<'a, T, 2>>,
    ) -> Result<()> {
        self.launch(stream, x.into(), logits.into(), weights, out.into(), Some(workspace.into()))
    }

    /// The bytes of workspace that a run of so many tokens with these weights needs.
    pub fn workspace_len(&self, tokens: usize, weights: Experts<T>) -> Result<usize> {
        let (Moe { experts, chosen, width, hidden, .. }, own) = (self.moe, Between::<T>::bytes(self.moe, tokens)?);
        let rows = |columns| Matrices::imagined([tokens * chosen, columns]);
        let first = self.gate_up.workspace_len(experts, rows(width), weights.gate_up)?;
        Ok(own + first.max(self.down.workspace_len(experts, rows(hidden), weights.down)?))
    }

    /// Routes these tokens, and [tunes](GroupedPlan::tune) the two grouped GEMMs on them. It gives the ranking of each.
    pub fn tune<'a>(
        &mut self,
        stream: &Stream,
        x: impl Into<TensorView<'a, T, 2>>,
        logits: impl Into<TensorView<'a, L, 2>>,
        weights: Experts<T>,
    ) -> Result<[Vec<Ranked<Config>>; 2]> {
        let (x, logits) = (x.into(), logits.into());
        let tokens = self.check(x, logits, weights, x.shape())?;
        let mut bytes = stream.alloc([Between::<T>::bytes(self.moe, tokens)?])?;
        let mut between = Between::new(self.moe, tokens, bytes.view_mut())?;
        self.dispatch(stream, x, logits, &mut between)?;
        let (sorted, sizes, mut hidden) = (between.sorted.view(), between.sizes.view(), between.hidden);
        let first = self.gate_up.tune(stream, sorted, weights.gate_up, sizes, ())?;
        self.gate_up.run(stream, sorted, weights.gate_up, sizes, (), hidden.view_mut())?;
        Ok([first, self.down.tune(stream, hidden.view(), weights.down, sizes, ())?])
    }

    /// Checks the shapes of a run, and gives its tokens.
    fn check(
        &self,
        x: TensorView<T, 2>,
        logits: TensorView<L, 2>,
        weights: Experts<T>,
        out: [usize; 2],
    ) -> Result<usize> {
        let (Moe { experts, width, hidden, .. }, [tokens, _]) = (self.moe, x.shape());
        let shapes: [(&str, &[usize], &[usize]); 5] = [
            ("x", &x.shape(), &[tokens, width]),
            ("the tensor of logits", &logits.shape(), &[tokens, experts]),
            ("gate_up", &weights.gate_up.shape(), &[experts, 2 * hidden, width]),
            ("down", &weights.down.shape(), &[experts, width, hidden]),
            ("the output", &out, &[tokens, width]),
        ];
        for (name, given, wanted) in shapes {
            ensure!(given == wanted, NAME, "{name} has shape {given:?}, and must have {wanted:?}");
        }
        Ok(tokens)
    }

    /// Routes the tokens, and sorts copies of them by expert.
    fn dispatch(
        &self,
        stream: &Stream,
        x: TensorView<T, 2>,
        logits: TensorView<L, 2>,
        between: &mut Between<T>,
    ) -> Result<()> {
        let Between { experts, weights, rows, sizes, sorted, .. } = between;
        let slots = [rows.view().len()];
        self.route.launch(stream, logits, experts.view_mut(), weights.view_mut())?;
        self.sort.launch(stream, experts.view().reshape(slots)?, sizes.view_mut(), rows.view_mut().reshape(slots)?)?;
        self.gather[is_aligned(x)].launch(stream, x, rows.view(), sorted.view_mut())
    }

    fn launch(
        &self,
        stream: &Stream,
        x: TensorView<T, 2>,
        logits: TensorView<L, 2>,
        experts: Experts<T>,
        out: TensorViewMut<T, 2>,
        workspace: Option<TensorViewMut<u8>>,
    ) -> Result<()> {
        let tokens = self.check(x, logits, experts, out.shape())?;
        let (own, is_given) = (Between::<T>::bytes(self.moe, tokens)?, workspace.is_some());
        let len = if is_given { self.workspace_len(tokens, experts)? } else { own };
        self.workspace.lend_unless(workspace, NAME, stream, len, |bytes| {
            let [own, mut rest] = bytes.split_at(0, own)?;
            let mut between = Between::new(self.moe, tokens, own)?;
            self.dispatch(stream, x, logits, &mut between)?;
            let Between { weights, rows, sizes, mut sorted, mut hidden, .. } = between;
            let mut project =
                |plan: &GroupedPlan<T>, a: TensorView<T, 2>, b: TensorView<T, 3>, out: TensorViewMut<T, 2>| {
                    plan.launch(
                        stream,
                        (a.into(), b),
                        sizes.view(),
                        Arguments::new(()),
                        out.into(),
                        is_given.then(|| rest.view_mut()),
                    )
                };
            project(&self.gate_up, sorted.view(), experts.gate_up, hidden.view_mut())?;
            project(&self.down, hidden.view(), experts.down, sorted.view_mut())?;
            self.combine[is_aligned(out.view())].launch(stream, sorted.view(), rows.view(), weights.view(), out)
        })
    }
}
