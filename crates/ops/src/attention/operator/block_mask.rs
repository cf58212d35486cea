//! Making a block-sparse mask, and the lists that the kernels take it in.

use warploom_runtime::lang::ir::Type;
use warploom_runtime::{Device, Result, Stream};

use super::Argument::{Params, Tensor};
use super::{Class, ClosureInputs, launch};
use crate::attention::batch::{AnyBatch, BatchFlags, extents};
use crate::attention::kernels::{Kernel, Side};
use crate::attention::problem::AnyAttention;
use crate::{Launcher, Operand, Operator, Plan};

/// Launches the kernel that lists the blocks for each block of one side, if the batch has a
/// block-sparse mask, and gives the lists.
pub(super) fn list_blocks<'w>(
    launcher: &mut Launcher<'_, 'w>,
    attention: &AnyAttention,
    class: &Class,
    (batch, inputs): (&AnyBatch, &dyn ClosureInputs),
    side: Side,
) -> Result<Option<Operand<'w>>> {
    let Some(states) = batch.extras.block_mask.map(Operand::from) else {
        return Ok(None);
    };
    let [_, heads, queries, keys] = extents(&states);
    let [own, others] = if side == Side::Queries {
        [queries, keys]
    } else {
        [keys, queries]
    };
    let lists = Operand::in_workspace(
        launcher,
        Type::U32,
        &[class.sizes.sequences, heads, own, 1 + others],
    )?;
    let arguments = [Tensor(&states), Tensor(&lists), Params(batch, inputs, None)];
    // SAFETY: these are its parameters.
    unsafe {
        launch(
            launcher,
            attention,
            Kernel::BlockLists(side),
            class.flags,
            &arguments,
        )
    }?;
    Ok(Some(lists))
}

/// The tensors of one run. The inputs are those that the layer's closures declare.
pub(in crate::attention) struct Args<'a> {
    pub(in crate::attention) batch: AnyBatch<'a>,
    pub(in crate::attention) inputs: &'a dyn ClosureInputs,
    pub(in crate::attention) states: Operand<'a>,
}

struct MaskOperator(AnyAttention);

impl Operator for MaskOperator {
    type Args<'a> = Args<'a>;
    type Class = BatchFlags;
    type Config = ();

    fn name(&self) -> &'static str {
        "attention"
    }

    fn problem(&self) -> String {
        "attention-block-mask".into()
    }

    fn classify(&self, Args { batch, states, .. }: &Args) -> Result<BatchFlags> {
        let (sizes, flags) = batch.check(&self.0.layer)?;
        sizes.check_block_mask(&self.0.layer, flags, extents(states))?;
        Ok(flags)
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
        let arguments = [Tensor(&args.states), Params(&args.batch, args.inputs, None)];
        // SAFETY: these are its parameters.
        unsafe { launch(launcher, &self.0, Kernel::BlockMask, flags, &arguments) }
    }

    fn tensors<'a>(&self, args: &'a mut Args) -> Vec<Operand<'a>> {
        vec![args.states.clone()]
    }
}

/// The plan under the typed [shell](crate::attention::MaskBuilder).
#[derive(Debug)]
pub(in crate::attention) struct AnyMaskBuilder(Plan<MaskOperator>);

impl AnyMaskBuilder {
    pub(in crate::attention) fn new(attention: AnyAttention, device: &Device) -> Self {
        Self(Plan::new(device, MaskOperator(attention)))
    }

    pub(in crate::attention) fn run(&self, stream: &Stream, args: Args) -> Result<()> {
        self.0.run(stream, args)
    }
}
