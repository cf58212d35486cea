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

/// With so many rows for each multiprocessor, small blocks fill it, and fewer warps repeat the steps
/// between the passes. They still have the threads to list the usual top-k.
const MANY_ROWS: usize = 8;
const SMALL_BLOCK: usize = 128;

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
    /// The seed, the temperature, top-k, top-p and min-p. Each is a scalar, or has an element for each
    /// row.
    pub(super) settings: [Operand<'a>; 5],
    pub(super) tokens: Operand<'a>,
}

/// Both sizes, rounded up to powers of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Class {
    rows: usize,
    vocabulary: usize,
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
        Ok(Class {
            rows: rows
                .min(MANY_ROWS * self.device.sm_count() as usize)
                .next_power_of_two(),
            vocabulary: vocabulary.next_power_of_two(),
        })
    }

    fn class_name(&self, Class { rows, vocabulary }: &Class) -> String {
        format!("{rows} rows of {vocabulary}")
    }

    fn candidates(&self, class: &Class, device: &Device) -> Result<Vec<SampleConfig>> {
        let most = (device.target().max_cluster() as usize)
            .min(class.vocabulary / MIN_SHARE)
            .max(1);
        let idle = device.sm_count() as usize / class.rows;
        let share = (MANY_ROWS * device.sm_count() as usize / class.rows).max(1);
        let most_threads = (SMALL_BLOCK << share.ilog2())
            .max(class.vocabulary / 256)
            .min(1024);
        let default = SampleConfig {
            threads: (class.vocabulary / kernel::ITEMS as usize).clamp(WARP as usize, most_threads)
                as u32,
            cluster: 1 << idle.clamp(1, most).ilog2(),
        };
        let others = (0..=most.ilog2()).flat_map(|power| {
            [1, 2, 4].map(|part| SampleConfig {
                threads: default.threads / part,
                cluster: 1 << power,
            })
        });
        let others = others.filter(|other| *other != default && other.threads >= WARP);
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
        _: &Class,
        &config: &SampleConfig,
        args: &mut Args,
    ) -> Result<()> {
        let Args {
            logits,
            settings,
            tokens,
        } = &*args;
        let vector = 16 / logits.ty.bytes() as usize;
        let is_aligned = logits.strides[1] == 1
            && logits.address.is_multiple_of(16)
            && [logits.shape[1], logits.strides[0]]
                .iter()
                .all(|count| count.is_multiple_of(vector));
        let are_tensors = settings.each_ref().map(|setting| setting.memory.is_some());
        let trace = |target| {
            let program = lang::trace(NAME, target, &[], |()| {
                let view = logits.declare("the logits");
                let view = if is_aligned {
                    view.with_aligned_rows(16)
                } else {
                    view
                };
                let settings = settings.each_ref().map(|setting| match setting.memory {
                    Some(_) => kernel::Setting::Tensor(setting.declare("a setting")),
                    None => kernel::Setting::Scalar(AnyVal::declare("a setting", setting.ty)),
                });
                let vector = if is_aligned { vector as u32 } else { 1 };
                kernel::sample(
                    &view,
                    &settings,
                    &tokens.declare("the tokens"),
                    vector,
                    config,
                );
            });
            Ok(program?.into_ir())
        };
        // SAFETY: the language checks every access against the tensors that are declared, which these
        // are, and the key holds all that their declarations depend on.
        unsafe {
            launcher.launch_ir(
                (config, is_aligned, are_tensors, logits.ty, tokens.ty),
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
