//! The forward pass: the choice of its configuration, and warming.

use std::collections::HashMap;

use parking_lot::Mutex;
use warploom_runtime::{Device, Result, Stream};

use super::block_mask::list_blocks;
use super::forward_launches::Launches;
use super::{Class, ClosureInputs, NoInputs, alloc_bytes, problem_name, volume};
use crate::attention::Config;
use crate::attention::batch::{AnyBatch, BatchFlags, check_shape, is_aligned};
use crate::attention::heuristic::{Mainloop, Model};
use crate::attention::kernels::Side;
use crate::attention::problem::AnyAttention;
use crate::tuning::Ranked;
use crate::{Launcher, Operand, Operator, Plan, WorkspaceRef};

/// How many times the workspace of the model's own choices a tuned one may take.
const TUNED_WORKSPACE: usize = 4;
/// The sequences of a mixed batch that warming reserves workspace for, unless it is given more.
const WARMED_SEQUENCES: usize = 1 << 16;

/// The tensors of one run. They have the types of the layer, and the inputs are those that its
/// closures declare.
pub(in crate::attention) struct Args<'a> {
    pub(in crate::attention) batch: AnyBatch<'a>,
    pub(in crate::attention) inputs: &'a dyn ClosureInputs,
    pub(in crate::attention) out: Operand<'a>,
    pub(in crate::attention) lse: Option<Operand<'a>>,
}

struct ForwardOperator {
    attention: AnyAttention,
    device: Device,
    decode_configs: Mutex<HashMap<BatchFlags, Config>>,
}

impl Operator for ForwardOperator {
    type Args<'a> = Args<'a>;
    type Class = Class;
    type Config = Config;

    fn name(&self) -> &'static str {
        "attention"
    }

    fn problem(&self) -> String {
        problem_name("forward", &self.attention.layer)
    }

    fn class_name(&self, class: &Class) -> String {
        class.name()
    }

    fn classify(
        &self,
        Args {
            batch, out, lse, ..
        }: &Args,
    ) -> Result<Class> {
        let layer = &self.attention.layer;
        let (sizes, flags) = batch.check(layer)?;
        check_shape("the output", out.shape(), &batch.out_shape(layer))?;
        if let Some(lse) = lse {
            check_shape("the log-sum-exp", lse.shape(), &batch.lse_shape())?;
        }
        let flags = BatchFlags {
            has_lse: lse.is_some(),
            aligned_outputs: is_aligned(out),
            ..flags
        };
        Ok(Class { sizes, flags })
    }

    fn default_config(&self, class: &Class, _: &Device) -> Result<Config> {
        Ok(self.model(class).forward(class.sizes))
    }

    fn candidates(&self, class: &Class, _: &Device) -> Result<Vec<Config>> {
        Ok(self.model(class).forward_candidates(class.sizes))
    }

    fn check(&self, class: &Class, config: Config) -> Result<Config> {
        self.model(class).check(Mainloop::Forward, config)
    }

    /// Not if its splits take more workspace than [`AnyForward::warm`] reserves.
    fn takes_tuned(&self, class: &Class, config: &Config) -> bool {
        let Class { sizes, .. } = class;
        let partial_rows = [
            config.splits() as usize,
            sizes.sequences,
            sizes.queries,
            self.attention.layer.heads,
        ];
        config.splits() == 1
            || volume(&partial_rows) <= TUNED_WORKSPACE * self.model(class).most_split_rows()
    }

    fn launch(
        &self,
        launcher: &mut Launcher,
        class: &Class,
        &config: &Config,
        args: &mut Args,
    ) -> Result<()> {
        if class.sizes.sequences == 0 || args.batch.q.is_empty() {
            return Ok(());
        }
        let batch = (&args.batch, args.inputs);
        let block_lists = list_blocks(launcher, &self.attention, class, batch, Side::Queries)?;
        let mut launches = Launches {
            launcher,
            block_lists,
            attention: &self.attention,
            flags: class.flags,
            args,
        };
        if config.balanced {
            let model = self.model(class);
            let is_mixed = class.flags.varlen_q;
            let short = if is_mixed {
                self.decode_config(class)
            } else {
                config
            };
            let parts = model.parts(short, class.sizes);
            launches.balanced(
                short,
                parts,
                class.sizes.sequences,
                is_mixed.then_some(config),
            )?;
        } else if config.splits() > 1 {
            launches.split_kv(config)?;
        } else {
            let prepared = launches.prepare(config, class.sizes)?;
            launches.whole(config, &prepared)?;
        }
        launches.repair(config)
    }

    fn tensors<'a>(
        &self,
        Args {
            batch, out, lse, ..
        }: &'a mut Args,
    ) -> Vec<Operand<'a>> {
        [&batch.q, &batch.k, &batch.v, out]
            .into_iter()
            .chain(&*lse)
            .cloned()
            .collect()
    }
}

impl ForwardOperator {
    fn model(&self, class: &Class) -> Model<'_> {
        Model::new(&self.attention.layer, class.flags, &self.device)
    }

    /// [`Model::short`], which is too slow to ask for at each run.
    fn decode_config(&self, class: &Class) -> Config {
        let mut known = self.decode_configs.lock();
        *known
            .entry(class.flags)
            .or_insert_with(|| self.model(class).short())
    }
}

/// The plan under the typed [shell](crate::attention::Plan). It is not generic, so a user's crate
/// compiles none of it.
#[derive(Debug)]
pub(in crate::attention) struct AnyForward(Plan<ForwardOperator>);

impl AnyForward {
    pub(in crate::attention) fn new(attention: AnyAttention, device: &Device) -> Self {
        Self(Plan::new(
            device,
            ForwardOperator {
                attention,
                device: device.clone(),
                decode_configs: Mutex::default(),
            },
        ))
    }

    pub(in crate::attention) fn with_config(self, config: Config) -> Self {
        Self(self.0.with_config(config))
    }

    /// A batch with a placeholder for its output, for a question that launches nothing.
    fn dry_args<'a>(&self, batch: AnyBatch<'a>) -> Result<Args<'a>> {
        let layer = &self.0.operator().attention.layer;
        let out = Operand::placeholder(layer.element, &batch.out_shape(layer))?;
        Ok(Args {
            batch,
            inputs: &NoInputs,
            out,
            lse: None,
        })
    }

    pub(in crate::attention) fn config(&self, batch: AnyBatch) -> Result<Config> {
        self.0.config(self.dry_args(batch)?)
    }

    pub(in crate::attention) fn candidates(&self, batch: AnyBatch) -> Result<Vec<Config>> {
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

    /// The model chooses among a few kernels whatever the sizes are, and splits only a batch that
    /// leaves multiprocessors idle. So warming needs no largest batch.
    pub(in crate::attention) fn warm(&self, stream: &Stream, mut args: Args) -> Result<()> {
        let Self(plan) = self;
        if plan.forced().is_some() {
            return plan.warm(stream, args);
        }
        let class = plan.operator().classify(&args)?;
        let model = plan.operator().model(&class);
        plan.compile(&model.forward_defaults(), &mut args)?;

        let mut rows = model.most_split_rows();
        for config in plan.tuned().into_values() {
            // A run ignores a tuned configuration that does not compile.
            if plan.compile(&[config], &mut args).is_ok() {
                rows = TUNED_WORKSPACE * model.most_split_rows();
            }
        }
        // Beside the partial results there are three words for each part, of which there are far fewer
        // than rows, and two for each sequence. Each of the five tensors is rounded up to 32 words.
        let sequences =
            class.sizes.sequences.max(WARMED_SEQUENCES) * usize::from(class.flags.varlen_q);
        let elements = rows * (model.layer.head_dims[1] + 4) + 2 * sequences + 6 * 32;
        // What grows with the batch, such as a block-sparse mask's lists.
        let own = plan.workspace_len(args)?;
        plan.reserve(stream, own + elements * size_of::<f32>())
    }

    pub(in crate::attention) fn tune(
        &self,
        stream: &Stream,
        batch: AnyBatch,
        inputs: &dyn ClosureInputs,
    ) -> Result<Vec<Ranked<Config>>> {
        let layer = &self.0.operator().attention.layer;
        batch.check(layer)?;
        let shape = batch.out_shape(layer);
        let mut memory = alloc_bytes(stream, layer.element, &shape)?;
        let out = Operand::in_bytes(memory.view_mut(), layer.element, &shape);
        self.0.tune(
            stream,
            Args {
                batch,
                inputs,
                out,
                lse: None,
            },
        )
    }
}
