//! A layer's MLP: `down(silu(gate(x)) · up(x))`, or a mixture of such experts.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use warploom::ops::gemm::epilogue;
use warploom::ops::moe::{self, Moe, Router};
use warploom::prelude::*;

use super::Experts;
use super::buffers::{Activations, first, first_mut};
use super::linear::{Linear, Weights};
use super::loader::{Loader, rounded};
use super::parallel::Share;
use crate::checkpoint::{Matrix, Side};

/// Packed weights have a gate only if each half is whole panels of so many rows.
const PANEL_ROWS: usize = 16;

pub enum Mlp {
    Dense {
        gate_up: GateUp,
        down: Linear,
    },
    Experts {
        router: Linear<(), f32>,
        plan: Arc<moe::Plan<bf16>>,
        gate_up: Weights,
        down: Weights,
    },
}

pub enum GateUp {
    /// One GEMM, whose epilogue has both sums.
    Fused(Linear),
    /// For two formats: the gate's epilogue multiplies what the other GEMM has written.
    Apart {
        up: Linear,
        gate: Linear<Current<bf16>>,
    },
}

fn gate_in_place(gate: Tile<f32>, up: Current<bf16>) -> Tile<bf16> {
    (Activation::Silu.apply(gate) * up.load().cast()).cast()
}

/// The gate, the up projection and the down projection of some of so many hidden units.
fn projections<'a>(
    loader: &Loader<'a>,
    prefix: &str,
    hidden: usize,
    own: &Range<usize>,
) -> Result<[Matrix<'a>; 3]> {
    let width = loader.config.width;
    let part = |name, shape, side| {
        loader.matrix_part(&format!("{prefix}.{name}_proj"), shape, side, own.clone())
    };
    Ok([
        part("gate", [hidden, width], Side::Outputs)?,
        part("up", [hidden, width], Side::Outputs)?,
        part("down", [width, hidden], Side::Inputs)?,
    ])
}

impl Mlp {
    pub fn dense(loader: &mut Loader, share: &Share, prefix: &str) -> Result<Self> {
        let [gate, up, down] = projections(loader, prefix, loader.config.hidden, &share.hidden)?;
        let gate_up = if gate.stacks_on(&up) && gate.outputs().is_multiple_of(PANEL_ROWS) {
            GateUp::Fused(loader.linear(&[gate, up], epilogue::gated(Activation::Silu))?)
        } else {
            GateUp::Apart {
                up: loader.linear(&[up], rounded)?,
                gate: loader.linear(&[gate], gate_in_place)?,
            }
        };
        Ok(Self::Dense {
            gate_up,
            down: loader.linear(&[down], rounded)?,
        })
    }

    pub fn experts(
        loader: &mut Loader,
        share: &Share,
        prefix: &str,
        experts: &Experts,
    ) -> Result<Self> {
        let Loader { device, config, .. } = *loader;
        let router = loader.matrix(&format!("{prefix}.gate"), [experts.count, config.width])?;
        let mut all: Vec<[Matrix; 3]> = Vec::new();
        for index in 0..experts.count {
            let expert = format!("{prefix}.experts.{index}");
            let own = projections(loader, &expert, experts.hidden, &share.expert_hidden)?;
            let model = all.first().unwrap_or(&own);
            ensure!(
                own[0].stacks_on(&own[1])
                    && std::iter::zip(model, &own).all(|(model, own)| model.has_format_of(own)),
                "`{expert}` must have the formats of the other experts, and one for its gate and its up projection"
            );
            all.push(own);
        }
        let gate_up = loader.upload(&Vec::from_iter(all.iter().map(|own| &own[..2])))?;
        let down = loader.upload(&Vec::from_iter(all.iter().map(|own| &own[2..])))?;

        let hidden = share.expert_hidden.len();
        let mut layer = Moe::new(experts.count, experts.chosen, config.width, hidden);
        if !experts.renormalizes {
            layer = layer.router(Router::SoftmaxOverAll);
        }
        if loader.batch_invariant {
            layer = layer.batch_invariant();
        }
        let build = || layer.build_packed(device, gate_up.format(), down.format());
        Ok(Self::Experts {
            plan: loader.plan::<Moe, _>(gate_up.key() + &down.key(), build)?,
            router: loader.linear(&[router], rounded)?,
            gate_up,
            down,
        })
    }

    /// From `normed` to `update`.
    pub fn run(
        &self,
        stream: &Stream,
        tokens: usize,
        memory: &mut Activations,
    ) -> warploom::Result<()> {
        let workspace = &mut memory.workspace;
        let x = first(&memory.normed, tokens)?;
        let update = first_mut(&mut memory.update, tokens)?;
        match self {
            Self::Dense { gate_up, down } => {
                let mut hidden = first_mut(&mut memory.hidden, tokens)?;
                match gate_up {
                    GateUp::Fused(both) => both.run(workspace, stream, x, (), hidden.view_mut())?,
                    GateUp::Apart { up, gate } => {
                        up.run(workspace, stream, x, (), hidden.view_mut())?;
                        gate.run(workspace, stream, x, (), hidden.view_mut())?;
                    }
                }
                down.run(workspace, stream, hidden.view(), (), update)
            }
            Self::Experts {
                router,
                plan,
                gate_up,
                down,
            } => {
                let mut logits = first_mut(&mut memory.routing, tokens)?;
                router.run(workspace, stream, x, (), logits.view_mut())?;
                let weights = moe::Weights::new(gate_up.projection(), down.projection());
                plan.run_in(workspace, stream, x, logits.view(), weights, update)
            }
        }
    }
}
