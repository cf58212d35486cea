//! Merging: one kernel, with no configuration.

use warploom_runtime::{Device, Result, Stream, ensure};

use super::Argument::{self, Tensor};
use super::launch;
use crate::attention::MAX_PARTS;
use crate::attention::batch::{BatchFlags, check_shape, extents, has_vectors_of_eight};
use crate::attention::kernels::Kernel;
use crate::attention::problem::AnyAttention;
use crate::{Launcher, Operand, Operator, Plan};

/// The tensors of one run. The outputs have the type of the layer.
pub(in crate::attention) struct Args<'a> {
    /// An output and its LSE for each.
    pub(in crate::attention) parts: Vec<[Operand<'a>; 2]>,
    pub(in crate::attention) out: Operand<'a>,
    pub(in crate::attention) lse: Option<Operand<'a>>,
}

struct MergeOperator(AnyAttention);

impl Operator for MergeOperator {
    type Args<'a> = Args<'a>;
    type Class = BatchFlags;
    type Config = ();

    fn name(&self) -> &'static str {
        "attention"
    }

    fn problem(&self) -> String {
        "attention-merge".into()
    }

    fn classify(&self, Args { parts, out, lse }: &Args) -> Result<BatchFlags> {
        let layer = &self.0.layer;
        ensure!(
            (1..=MAX_PARTS).contains(&parts.len()),
            "attention",
            "a merge has 1 to {MAX_PARTS} parts, not {}",
            parts.len()
        );
        let [batch, tokens, ..] = extents(out);
        let lse_shape = [batch, layer.heads, tokens];
        check_shape(
            "the output",
            out.shape(),
            &[batch, tokens, layer.heads, layer.head_dims[1]],
        )?;
        if let Some(lse) = lse {
            check_shape("the log-sum-exp", lse.shape(), &lse_shape)?;
        }
        for [part, lse] in parts {
            check_shape("a part", part.shape(), out.shape())?;
            check_shape("a part's log-sum-exp", lse.shape(), &lse_shape)?;
        }
        let mut outs = parts.iter().map(|[out, _]| out).chain([out]);
        Ok(BatchFlags {
            has_lse: lse.is_some(),
            aligned_inputs: outs.all(has_vectors_of_eight),
            ..BatchFlags::default()
        })
    }

    fn candidates(&self, _: &BatchFlags, _: &Device) -> Result<Vec<()>> {
        Ok(vec![()])
    }

    fn launch(
        &self,
        launcher: &mut Launcher,
        &flags: &BatchFlags,
        (): &(),
        args: &mut Args,
    ) -> Result<()> {
        let mut arguments = vec![Tensor(&args.out), Argument::optional(&args.lse, 3)];
        arguments.extend(args.parts.iter().flatten().map(Tensor));
        // SAFETY: these are its parameters.
        unsafe {
            launch(
                launcher,
                &self.0,
                Kernel::Merge(args.parts.len()),
                flags,
                &arguments,
            )
        }
    }

    fn tensors<'a>(&self, args: &'a mut Args) -> Vec<Operand<'a>> {
        let read = args.parts.iter().flatten();
        read.chain([&args.out]).chain(&args.lse).cloned().collect()
    }
}

/// The plan under the typed [shell](crate::attention::Merge).
#[derive(Debug)]
pub(in crate::attention) struct AnyMerge(Plan<MergeOperator>);

impl AnyMerge {
    pub(in crate::attention) fn new(attention: AnyAttention, device: &Device) -> Self {
        Self(Plan::new(device, MergeOperator(attention)))
    }

    pub(in crate::attention) fn run(&self, stream: &Stream, args: Args) -> Result<()> {
        self.0.run(stream, args)
    }
}
