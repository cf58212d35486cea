//! Sampling as an [`Operator`].

use serde::{Deserialize, Serialize};
use warploom_runtime::lang::ir::Facts;
use warploom_runtime::lang::{self, AnyVal, WARP};
use warploom_runtime::{Device, Result, ensure};

use super::{NAME, kernel};
use crate::plan::config_text;
use crate::rows::MAX_LINE;
use crate::{Launcher, Operand, Operator};

/// A block of a cluster has at least so many logits, or its barriers would outweigh its passes.
const MIN_SHARE: usize = 8192;

/// A thread has at least so many logits. Where there are rows enough to fill the device it has so many
/// bytes of them, so that few warps repeat the steps between the passes, and the caches still hold the
/// rows that are at work.
const MIN_ITEMS: usize = 32;
const THREAD_BYTES: usize = 1024;
/// Such a block still has the threads to compare all pairs of the usual top-k.
const SMALL_BLOCK: usize = 128;
/// The threads that a multiprocessor runs.
const RESIDENT: usize = 1024;

/// The threads that share a row of logits.
///
/// It prints as, and parses from, `threads=1024,cluster=8`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SampleConfig {
    /// Those of a block.
    pub threads: u32,
    /// The blocks.
    pub cluster: u32,
}

config_text!(SampleConfig, "sample");

pub(super) struct SampleOperator {
    pub(super) device: Device,
}

pub(super) struct Args<'a> {
    pub(super) logits: Operand<'a>,
    /// The seed, the temperature, top-k, top-p, min-p and the counter. Each is a scalar, or has an
    /// element for each row.
    pub(super) settings: [Operand<'a>; 6],
    /// Whether the row's number takes the counter's place.
    pub(super) counts_rows: bool,
    pub(super) tokens: Operand<'a>,
}

/// The sizes are rounded up to powers of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Class {
    rows: usize,
    vocabulary: usize,
    logit_bytes: usize,
}

impl Operator for SampleOperator {
    type Args<'a> = Args<'a>;
    type Class = Class;
    type Config = SampleConfig;

    fn name(&self) -> &'static str {
        NAME
    }

    fn classify(&self, args: &Args) -> Result<Class> {
        let [rows, vocabulary] = [0, 1].map(|axis| args.logits.shape[axis]);
        ensure!(
            (1..=MAX_LINE).contains(&vocabulary),
            NAME,
            "a row has {vocabulary} logits, and must have 1 to {MAX_LINE}"
        );
        let ty = args.tokens.ty;
        ensure!(
            vocabulary as i128 <= Facts::any(ty).max + 1,
            NAME,
            "{ty} cannot number {vocabulary} tokens"
        );
        let enough = RESIDENT / SMALL_BLOCK * self.device.sm_count() as usize;
        Ok(Class {
            rows: rows.min(enough).next_power_of_two(),
            vocabulary: vocabulary.next_power_of_two(),
            logit_bytes: args.logits.ty.bytes() as usize,
        })
    }

    fn class_name(&self, class: &Class) -> String {
        let Class {
            rows,
            vocabulary,
            logit_bytes,
        } = class;
        format!("{rows} rows of {vocabulary} logits of {logit_bytes} bytes")
    }

    fn candidates(&self, class: &Class, device: &Device) -> Result<Vec<SampleConfig>> {
        let most = (device.target().max_cluster() as usize)
            .min(class.vocabulary / MIN_SHARE)
            .max(1);
        let idle = device.sm_count() as usize / class.rows;
        let cluster = 1 << idle.clamp(1, most).ilog2();
        let share = (RESIDENT * device.sm_count() as usize / class.rows).max(1);
        let threads = (class.vocabulary * class.logit_bytes / THREAD_BYTES)
            .max(1 << share.ilog2())
            .max(SMALL_BLOCK)
            .min(class.vocabulary / cluster / MIN_ITEMS);
        let default = SampleConfig {
            threads: threads.clamp(WARP as usize, RESIDENT) as u32,
            cluster: cluster as u32,
        };
        let others = (0..=most.ilog2()).flat_map(|power| {
            [8, 4, 2, 1].map(|quarters| SampleConfig {
                threads: default.threads * quarters / 4,
                cluster: 1 << power,
            })
        });
        let others = others.filter(|&other| other != default && self.check(class, other).is_ok());
        Ok(std::iter::once(default).chain(others).collect())
    }

    fn check(&self, _: &Class, config: SampleConfig) -> Result<SampleConfig> {
        let SampleConfig { threads, cluster } = config;
        ensure!(
            (WARP..=1024).contains(&threads) && threads.is_multiple_of(WARP),
            NAME,
            "`threads` is {threads}, and must be 1 to 32 whole warps"
        );
        let most = self.device.target().max_cluster();
        ensure!(
            (1..=most).contains(&cluster),
            NAME,
            "`cluster` is {cluster}, and must be 1 to {most}"
        );
        Ok(config)
    }

    fn tensors<'a>(&self, args: &'a mut Args) -> Vec<Operand<'a>> {
        vec![args.logits.clone(), args.tokens.clone()]
    }

    fn launch(
        &self,
        launcher: &mut Launcher,
        class: &Class,
        &config: &SampleConfig,
        args: &mut Args,
    ) -> Result<()> {
        let Args {
            logits,
            settings,
            counts_rows,
            tokens,
        } = &*args;
        let constants = kernel::Constants {
            config,
            is_contiguous: logits.strides[1] == 1,
            bits: class.vocabulary.ilog2().max(1),
            counts_rows: *counts_rows,
        };
        let are_tensors = settings.each_ref().map(|setting| setting.memory.is_some());
        let trace = |target| {
            let program = lang::trace(NAME, target, &[], |()| {
                let view = logits.declare("the logits");
                let settings = settings.each_ref().map(|setting| match setting.memory {
                    Some(_) => kernel::Setting::Tensor(setting.declare("a setting")),
                    None => kernel::Setting::Scalar(AnyVal::declare("a setting", setting.ty)),
                });
                kernel::sample(view, &settings, &tokens.declare("the tokens"), constants);
            });
            Ok(program?.into_ir())
        };
        // SAFETY: the language checks every access against the tensors that are declared, which these
        // are, and the key holds all that their declarations depend on.
        unsafe {
            launcher.launch_ir(
                (constants, are_tensors, logits.ty, tokens.ty),
                &trace,
                &mut |binder| {
                    logits.bind(binder)?;
                    for setting in settings {
                        match setting.memory {
                            Some(_) => setting.bind(binder)?,
                            None => _ = binder.bits(setting.address),
                        }
                    }
                    tokens.bind(binder)
                },
            )
        }
    }
}
