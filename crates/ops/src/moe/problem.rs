//! The description of a mixture of experts, and its rules.

use std::sync::Arc;

use warploom_runtime::lang::{Float, Half, Tile, WARP};
use warploom_runtime::{Device, Result, ensure};

use super::gate::{down, gate_up};
use super::{Gate, Plan, Router};
use crate::gemm::Format;
use crate::quantized::Packed;
use crate::{Activation, Gemm};

pub(super) const NAME: &str = "moe";
/// What errors call the weights of the two GEMMs.
pub(super) const PROJECTIONS: [&str; 2] = ["gate_up", "down"];
/// A warp holds a token's logits in its registers, and a lane each of its experts, or of its groups.
const MAX_EXPERTS: usize = 1024;
const LANES: usize = WARP as usize;

/// `out = Σ weight · down(activation(gate(x)) · up(x))`, over the experts that a [`Router`] chooses
/// for a token. By default those have the greatest logits, and the weights are their softmax.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Moe<G = Activation, const BIASED: bool = false> {
    pub(super) layer: Layer,
    pub(super) gate: G,
}

/// All of a [`Moe`] but its gate.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layer {
    /// Those that are routed.
    pub(super) experts: usize,
    pub(super) chosen: usize,
    pub(super) shared: usize,
    pub(super) width: usize,
    pub(super) hidden: usize,
    pub(super) router: Router,
    pub(super) scale: f32,
    pub(super) is_biased: bool,
    is_batch_invariant: bool,
}

impl Moe {
    /// So many `experts`, of which `chosen` see each token. Each widens its `width` values to
    /// `hidden`, with SiLU.
    pub fn new(experts: usize, chosen: usize, width: usize, hidden: usize) -> Self {
        let layer = Layer {
            experts,
            chosen,
            shared: 0,
            width,
            hidden,
            router: Router::Softmax,
            scale: 1.0,
            is_biased: false,
            is_batch_invariant: false,
        };
        Self {
            layer,
            gate: Activation::Silu,
        }
    }
}

impl<G: Gate, const BIASED: bool> Moe<G, BIASED> {
    /// Another activation for the gate.
    pub fn activation(self, activation: Activation) -> Moe<Activation, BIASED> {
        Moe {
            layer: self.layer,
            gate: activation,
        }
    }

    /// Traces a closure in place of `activation(gate) · up`, such as
    /// [`clamped_swiglu`](super::clamped_swiglu). It sees both after their biases, and before any
    /// rounding.
    ///
    /// ```
    /// # use warploom_ops::moe::Moe;
    /// let squared_relu = Moe::new(8, 2, 64, 32).gate(|gate, up| gate.map(|g| g.relu() * g.relu()) * up);
    /// ```
    pub fn gate<F>(self, gate: F) -> Moe<F, BIASED>
    where
        F: Fn(Tile<f32>, Tile<f32>) -> Tile<f32> + Send + Sync + 'static,
    {
        Moe {
            layer: self.layer,
            gate,
        }
    }

    /// Gives all three projections [biases](super::Weights::with_biases).
    pub fn biased(self) -> Moe<G, true> {
        Moe {
            layer: Layer {
                is_biased: true,
                ..self.layer
            },
            gate: self.gate,
        }
    }

    /// Another way to choose and weight the experts.
    pub fn router(mut self, router: Router) -> Self {
        self.layer.router = router;
        self
    }

    /// Short for [`Router::SoftmaxOverAll`].
    pub fn softmax_over_all(self) -> Self {
        self.router(Router::SoftmaxOverAll)
    }

    /// Multiplies the chosen experts' weights, as DeepSeek's `routed_scaling_factor` does.
    pub fn scale(mut self, scale: f32) -> Self {
        self.layer.scale = scale;
        self
    }

    /// Adds experts that see every token, with a weight of one. Their matrices and biases follow the
    /// routed experts', so they take no launch of their own.
    pub fn shared_experts(mut self, count: usize) -> Self {
        self.layer.shared = count;
        self
    }

    /// Gives a token's output the same bits whatever other tokens are run with it. See
    /// [the GEMM's](Gemm::batch_invariant).
    pub fn batch_invariant(mut self) -> Self {
        self.layer.is_batch_invariant = true;
        self
    }

    /// A plan for tokens and dense weights of `T`, and logits of `L`.
    pub fn build<T: Half, L: Float>(self, device: &Device) -> Result<Plan<T, L>> {
        self.layer.check()?;
        let [first, second] = self.layer.dense_gemms::<T>();
        let gemms = [
            gate_up::<T, _, BIASED>(first, Arc::new(self.gate), device)?,
            down::<T, _, BIASED>(second, device)?,
        ];
        Ok(Plan::new(device, self.layer, [None, None], gemms))
    }

    /// The same for [packed](crate::quantized) weights: a format of `2 · hidden` by `width`, and one
    /// of `width` by `hidden`. Either may be `None`, for dense weights. Tokens and hidden values stay
    /// `T`s.
    pub fn build_packed<'a, T: Half, L: Float>(
        self,
        device: &Device,
        gate_up_format: impl Into<Option<&'a Packed>>,
        down_format: impl Into<Option<&'a Packed>>,
    ) -> Result<Plan<T, L>> {
        let formats = [gate_up_format.into(), down_format.into()];
        self.layer.check()?;
        self.layer.check_formats(formats)?;
        let [first, second] = self.layer.dense_gemms::<T>();
        let packed = |format| self.layer.gemm(Gemm::linear_packed(format));
        let gate = Arc::new(self.gate);
        let gemms = [
            match formats[0] {
                Some(format) => gate_up::<T, _, BIASED>(packed(format), gate, device)?,
                None => gate_up::<T, _, BIASED>(first, gate, device)?,
            },
            match formats[1] {
                Some(format) => down::<T, _, BIASED>(packed(format), device)?,
                None => down::<T, _, BIASED>(second, device)?,
            },
        ];
        Ok(Plan::new(
            device,
            self.layer,
            formats.map(Option::<&Packed>::cloned),
            gemms,
        ))
    }
}

impl Layer {
    /// The experts of a token, chosen and shared.
    pub(super) fn slots(&self) -> usize {
        self.chosen + self.shared
    }

    /// All the experts, routed and shared.
    pub(super) fn matrices(&self) -> usize {
        self.experts + self.shared
    }

    /// The N and K of the two GEMMs.
    pub(super) fn shapes(&self) -> [[usize; 2]; 2] {
        [
            [self.hidden.saturating_mul(2), self.width],
            [self.width, self.hidden],
        ]
    }

    fn dense_gemms<T: Half>(&self) -> [Gemm<T, (), T>; 2] {
        self.shapes().map(|[n, k]| self.gemm(Gemm::linear(n, k)))
    }

    /// One of its GEMMs, with what the layer promises.
    fn gemm<T: Half, F: Format<T>>(&self, gemm: Gemm<T, (), T, F>) -> Gemm<T, (), T, F> {
        match self.is_batch_invariant {
            true => gemm.batch_invariant(),
            false => gemm,
        }
    }

    fn check(&self) -> Result<()> {
        let Self {
            experts,
            chosen,
            shared,
            ..
        } = *self;
        ensure!(
            (1..=MAX_EXPERTS).contains(&experts),
            NAME,
            "there are {experts} experts, and there may be 1 to {MAX_EXPERTS}"
        );
        let most = experts.min(LANES);
        ensure!(
            (1..=most).contains(&chosen),
            NAME,
            "{chosen} of {experts} experts are chosen, and 1 to {most} may be"
        );
        ensure!(
            shared <= LANES - chosen,
            NAME,
            "a token has {chosen} chosen experts and {shared} shared ones, and the limit is {LANES} in all"
        );
        let Router::Sigmoid {
            groups,
            chosen_groups,
            ..
        } = self.router
        else {
            return Ok(());
        };
        ensure!(
            (1..=LANES).contains(&groups) && experts.is_multiple_of(groups),
            NAME,
            "{experts} experts cannot be split into {groups} groups: there may be 1 to {LANES}, of one size"
        );
        let size = experts / groups;
        let least = chosen.div_ceil(size);
        ensure!(
            (least..=groups).contains(&chosen_groups),
            NAME,
            "{chosen_groups} groups of {size} are chosen, and for {chosen} experts {least} to {groups} may be"
        );
        ensure!(
            size > 1 || chosen_groups == groups,
            NAME,
            "a group is rated by its two best experts, and each has one: make them one group"
        );
        Ok(())
    }

    fn check_formats(&self, formats: [Option<&Packed>; 2]) -> Result<()> {
        for ((name, format), [n, k]) in PROJECTIONS.into_iter().zip(formats).zip(self.shapes()) {
            if let Some(format) = format {
                ensure!(
                    format.shape() == [n, k],
                    NAME,
                    "the format of {name} is {format}, and must be {n} by {k}"
                );
            }
        }
        Ok(())
    }
}

pub(super) fn check_shape(name: &str, given: &[usize], wanted: &[usize]) -> Result<()> {
    ensure!(
        given == wanted,
        NAME,
        "{name} has shape {given:?}, and must have {wanted:?}"
    );
    Ok(())
}
