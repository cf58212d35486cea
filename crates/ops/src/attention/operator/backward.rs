//! The backward pass: the preprocess, the dK/dV kernel, and then either the dQ kernel or the
//! postprocess.

use warploom_runtime::lang::ir::Type;
use warploom_runtime::{Device, Result, Stream, ensure};

use super::Argument::{self, Params, Tensor};
use super::block_mask::list_blocks;
use super::{Class, ClosureInputs, NoInputs, alloc_bytes, launch, problem_name};
use crate::attention::batch::{AnyBatch, BatchFlags, check_shape, extents, is_aligned};
use crate::attention::heuristic::{Mainloop, Model};
use crate::attention::kernels::{Kernel, STATS_LINE, Side, needs_repair};
use crate::attention::problem::AnyAttention;
use crate::attention::{BackwardConfig, Config};
use crate::tuning::Ranked;
use crate::{Launcher, Operand, Operator, Plan, WorkspaceRef};

/// The tensors of one run. They have the types of the layer, and the inputs are those that its
/// closures declare.
pub(in crate::attention) struct Args<'a> {
    pub(in crate::attention) batch: AnyBatch<'a>,
    pub(in crate::attention) inputs: &'a dyn ClosureInputs,
    pub(in crate::attention) saved: AnySaved<'a>,
    /// dQ, dK and dV.
    pub(in crate::attention) gradients: [Operand<'a>; 3],
    pub(in crate::attention) d_bias: Option<Operand<'a>>,
    pub(in crate::attention) d_sinks: Option<Operand<'a>>,
}

/// What the forward pass gave, and the gradient of its output.
pub(in crate::attention) struct AnySaved<'a> {
    pub(in crate::attention) out: Operand<'a>,
    pub(in crate::attention) lse: Operand<'a>,
    pub(in crate::attention) d_out: Operand<'a>,
}

#[derive(Clone)]
struct BackwardOperator {
    attention: AnyAttention,
    device: Device,
    in_any_order: bool,
}

impl Operator for BackwardOperator {
    type Args<'a> = Args<'a>;
    type Class = Class;
    type Config = BackwardConfig;

    fn name(&self) -> &'static str {
        "attention"
    }

    fn problem(&self) -> String {
        problem_name(
            if self.in_any_order {
                "backward-any-order"
            } else {
                "backward"
            },
            &self.attention.layer,
        )
    }

    fn class_name(&self, class: &Class) -> String {
        class.name()
    }

    fn classify(&self, args: &Args) -> Result<Class> {
        let Args {
            batch,
            saved,
            gradients,
            ..
        } = args;
        let layer = &self.attention.layer;
        let (sizes, flags) = batch.check(layer)?;
        let is_plain = flags.page_size.is_none() && !flags.scales_scores() && !flags.is_latent;
        ensure!(
            is_plain,
            "attention",
            "the backward pass takes no pages, no scales and no latent cache"
        );
        let [dq, dk, dv] = gradients;
        check_shape("the output", saved.out.shape(), &batch.out_shape(layer))?;
        check_shape(
            "the output's gradient",
            saved.d_out.shape(),
            saved.out.shape(),
        )?;
        check_shape("the log-sum-exp", saved.lse.shape(), &batch.lse_shape())?;
        check_shape("dq", dq.shape(), batch.q.shape())?;
        check_shape("dk", dk.shape(), batch.k.shape())?;
        check_shape("dv", dv.shape(), batch.v.shape())?;
        if let Some(d_sinks) = &args.d_sinks {
            ensure!(
                flags.has_sinks,
                "attention",
                "the batch has no sinks to give the gradient of"
            );
            check_shape("the sinks' gradient", d_sinks.shape(), &[layer.heads])?;
        }
        if let Some(d_bias) = &args.d_bias {
            ensure!(
                layer.bias.is_some(),
                "attention",
                "the layer has no bias to give the gradient of"
            );
            let [sequences, heads, queries, keys] = extents(d_bias);
            let wanted = [
                if sequences == 1 { 1 } else { sizes.sequences },
                if heads == 1 { 1 } else { layer.heads },
                if flags.varlen_q {
                    queries
                } else {
                    sizes.queries
                },
                if flags.varlen_k || flags.has_key_lengths {
                    keys
                } else {
                    sizes.keys
                },
            ];
            check_shape("the bias's gradient", d_bias.shape(), &wanted)?;
        }
        let aligned_inputs =
            flags.aligned_inputs && is_aligned(&saved.out) && is_aligned(&saved.d_out);
        let aligned_outputs = gradients.iter().all(is_aligned);
        Ok(Class {
            sizes,
            flags: BatchFlags {
                aligned_inputs,
                aligned_outputs,
                ..flags
            },
        })
    }

    fn default_config(&self, class: &Class, _: &Device) -> Result<BackwardConfig> {
        Ok(self.model(class).backward(class.sizes))
    }

    fn candidates(&self, class: &Class, _: &Device) -> Result<Vec<BackwardConfig>> {
        Ok(self
            .model(class)
            .backward_candidates(class.sizes, self.in_any_order))
    }

    fn check(&self, class: &Class, config: BackwardConfig) -> Result<BackwardConfig> {
        let adds_dq = config.queries.is_none();
        ensure!(
            self.in_any_order || !adds_dq,
            "attention",
            "{config} adds in any order, which was not allowed"
        );
        ensure!(
            (config.keys == Config::SIMT) == (config.queries == Some(Config::SIMT)),
            "attention",
            "{config}: both kernels have `threads`, or neither"
        );
        let model = self.model(class);
        model.check(Mainloop::DkDv { adds_dq }, config.keys)?;
        if let Some(queries) = config.queries {
            model.check(Mainloop::Dq, queries)?;
        }
        Ok(config)
    }

    fn launch(
        &self,
        launcher: &mut Launcher,
        class: &Class,
        config: &BackwardConfig,
        args: &mut Args,
    ) -> Result<()> {
        if class.sizes.sequences == 0 && args.d_bias.is_none() && args.d_sinks.is_none() {
            return Ok(());
        }
        if !launcher.is_warming() {
            return self.launch_with(launcher, class, *config, args);
        }
        // Smaller batches may get other defaults.
        let defaults = self.model(class).backward_defaults();
        launcher.in_turn(defaults.into_iter().chain([*config]), |launcher, config| {
            self.launch_with(launcher, class, config, args)
        })
    }

    fn tensors<'a>(
        &self,
        Args {
            batch,
            saved,
            gradients,
            ..
        }: &'a mut Args,
    ) -> Vec<Operand<'a>> {
        let read = [
            &batch.q,
            &batch.k,
            &batch.v,
            &saved.out,
            &saved.lse,
            &saved.d_out,
        ];
        read.into_iter().chain(&*gradients).cloned().collect()
    }
}

impl BackwardOperator {
    fn model(&self, class: &Class) -> Model<'_> {
        Model::new(&self.attention.layer, class.flags, &self.device)
    }

    fn launch_with(
        &self,
        launcher: &mut Launcher,
        class: &Class,
        config: BackwardConfig,
        args: &Args,
    ) -> Result<()> {
        let Args {
            batch,
            inputs,
            saved: AnySaved { out, lse, d_out },
            gradients: [dq, dk, dv],
            d_bias,
            d_sinks,
        } = args;
        let Class { sizes, flags } = *class;
        let layer = &self.attention.layer;
        let adds_dq = config.queries.is_none();
        let is_simt = config.keys == Config::SIMT;
        let needs_stats = !is_simt || d_bias.is_some() || d_sinks.is_some();

        // Both have their heads before their tokens in memory.
        let [rows, tokens, heads, size] = batch.q_shape();
        let line = STATS_LINE as usize;
        let lines = if flags.varlen_q {
            tokens / line + sizes.sequences
        } else {
            tokens.div_ceil(line)
        };
        let stats = &Operand::in_workspace(launcher, Type::F32, &[rows, heads, lines, 2 * line])?;
        let dq_accum = adds_dq.then(|| {
            launcher
                .workspace::<f32, 4>([rows, heads, tokens, size])?
                .permute([0, 2, 1, 3])
        });
        let dq_accum = dq_accum.transpose()?.map(Operand::from);
        let dq_accum = Argument::optional(&dq_accum, 4);
        let mut list = |side| list_blocks(launcher, &self.attention, class, (batch, *inputs), side);
        let lists = [list(Side::Queries)?, list(Side::Keys)?];
        let [params, by_keys] = lists
            .each_ref()
            .map(|lists| Params(batch, *inputs, lists.as_ref()));

        let [out, lse, d_out, stats, dq, dk, dv] = [out, lse, d_out, stats, dq, dk, dv].map(Tensor);
        // SAFETY: each call below gives its kernel's parameters.
        let mut run = |kernel, arguments: &[_]| unsafe {
            launch(launcher, &self.attention, kernel, flags, arguments)
        };

        if needs_stats {
            let kernel = Kernel::Preprocess { clears_dq: adds_dq };
            run(kernel, &[out, d_out, lse, stats, dq_accum, params])?;
        }
        if let Some(d_sinks) = d_sinks {
            run(Kernel::Sinks, &[lse, stats, Tensor(d_sinks), params])?;
        }
        if let Some(d_bias) = d_bias {
            run(
                Kernel::Bias(d_bias.ty()),
                &[d_out, lse, stats, Tensor(d_bias), params],
            )?;
        }
        if is_simt {
            return run(Kernel::BackwardSimt, &[out, d_out, lse, dq, dk, dv, params]);
        }
        for wanted in self.model(class).dkdv_launches(config.keys, adds_dq) {
            run(
                Kernel::DkDv(config.keys, wanted),
                &[d_out, lse, stats, dq_accum, dk, dv, by_keys],
            )?;
        }
        let dq_arguments = [d_out, lse, stats, dq, params];
        let needs_repair = if let Some(queries) = config.queries {
            run(Kernel::Dq(queries), &dq_arguments)?;
            needs_repair(layer, flags, queries)
        } else {
            run(Kernel::Postprocess, &[dq_accum, lse, dq, params])?;
            layer.may_hide_keys(flags) || layer.skips_first_keys()
        };
        if needs_repair {
            run(Kernel::DqRepair, &dq_arguments)
        } else {
            Ok(())
        }
    }
}

/// The plan under the typed [shell](crate::attention::Backward). It is not generic, so a user's
/// crate compiles none of it.
#[derive(Debug)]
pub(in crate::attention) struct AnyBackward(Plan<BackwardOperator>);

impl AnyBackward {
    pub(in crate::attention) fn new(attention: AnyAttention, device: &Device) -> Self {
        Self(Plan::new(
            device,
            BackwardOperator {
                attention,
                device: device.clone(),
                in_any_order: false,
            },
        ))
    }

    /// It is another problem in the tuning file, so this is a new plan.
    pub(in crate::attention) fn in_any_order(self) -> Self {
        let operator = BackwardOperator {
            in_any_order: true,
            ..self.0.operator().clone()
        };
        let plan = Plan::new(self.0.device(), operator);
        Self(
            self.0
                .forced()
                .copied()
                .into_iter()
                .fold(plan, Plan::with_config),
        )
    }

    pub(in crate::attention) fn with_config(self, config: BackwardConfig) -> Self {
        Self(self.0.with_config(config))
    }

    /// A batch with placeholders for the other tensors, for a question that launches nothing.
    fn dry_args<'a>(&self, batch: AnyBatch<'a>) -> Result<Args<'a>> {
        let layer = &self.0.operator().attention.layer;
        let out = Operand::placeholder(layer.element, &batch.out_shape(layer))?.read_only();
        let lse = Operand::placeholder(Type::F32, &batch.lse_shape())?.read_only();
        let saved = AnySaved {
            d_out: out.clone(),
            out,
            lse,
        };
        let [dq, dk, dv] = [&batch.q, &batch.k, &batch.v]
            .map(|like| Operand::placeholder(like.ty(), like.shape()));
        Ok(Args {
            batch,
            inputs: &NoInputs,
            saved,
            gradients: [dq?, dk?, dv?],
            d_bias: None,
            d_sinks: None,
        })
    }

    pub(in crate::attention) fn config(&self, batch: AnyBatch) -> Result<BackwardConfig> {
        self.0.config(self.dry_args(batch)?)
    }

    pub(in crate::attention) fn candidates(&self, batch: AnyBatch) -> Result<Vec<BackwardConfig>> {
        self.0.candidates(self.dry_args(batch)?)
    }

    pub(in crate::attention) fn problem_name(&self, batch: AnyBatch) -> Result<String> {
        self.0.problem_name(self.dry_args(batch)?)
    }

    pub(in crate::attention) fn workspace_bytes(&self, batch: AnyBatch) -> Result<usize> {
        self.0.workspace_len(self.dry_args(batch)?)
    }

    pub(in crate::attention) fn run(
        &self,
        stream: &Stream,
        workspace: WorkspaceRef,
        args: Args,
    ) -> Result<()> {
        args.batch
            .check_seed(&self.0.operator().attention.layer, stream)?;
        self.0.run_in(workspace, stream, args)
    }

    pub(in crate::attention) fn tune(
        &self,
        stream: &Stream,
        batch: AnyBatch,
        inputs: &dyn ClosureInputs,
        saved: AnySaved,
    ) -> Result<Vec<Ranked<BackwardConfig>>> {
        batch.check(&self.0.operator().attention.layer)?;
        let AnyBatch { q, k, v, .. } = &batch;
        let alloc = |like: &Operand| alloc_bytes(stream, like.ty(), like.shape());
        let [mut dq, mut dk, mut dv] = [alloc(q)?, alloc(k)?, alloc(v)?];
        let gradients = [(&mut dq, q), (&mut dk, k), (&mut dv, v)]
            .map(|(memory, like)| Operand::in_bytes(memory.view_mut(), like.ty(), like.shape()));
        self.0.tune(
            stream,
            Args {
                batch,
                inputs,
                saved,
                gradients,
                d_bias: None,
                d_sinks: None,
            },
        )
    }
}
