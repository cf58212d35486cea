//! The forward pass, the backward pass and appending as [operators](crate::Operator), whose element
//! types are values.

pub(super) mod append;
pub(super) mod backward;
pub(super) mod block_mask;
pub(super) mod forward;
mod forward_launches;
pub(super) mod merge;

use warploom_runtime::lang::ir::Type;
use warploom_runtime::{AnyArguments, Binder, Result, Stream, Tensor};

use super::batch::{AnyBatch, BatchFlags, Sizes, Tables, bind_absent};
use super::kernels::Kernel;
use super::layer::Layer;
use super::problem::{AnyAttention, Mask};
use crate::{Launcher, Operand};

/// All of a batch that the choice of a configuration depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Class {
    pub(super) sizes: Sizes,
    pub(super) flags: BatchFlags,
}

impl Class {
    /// How a problem's name ends in the tuning file. Sizes that round up to the same powers of two
    /// share a name.
    fn name(&self) -> String {
        let Self { sizes, flags } = self;
        let [sequences, queries, keys] =
            [sizes.sequences, sizes.queries, sizes.keys].map(usize::next_power_of_two);
        let page = flags.page_size.unwrap_or(0);
        let packed = if flags.varlen_q { " packed" } else { "" };
        let fp8 = if flags.fp8_cache.is_some() {
            " fp8-cache"
        } else {
            ""
        };
        let unaligned = if flags.aligned_inputs {
            ""
        } else {
            " unaligned"
        };
        let sparse = if flags.has_block_mask {
            " block-sparse"
        } else {
            ""
        };
        let latent = if flags.is_latent { " latent" } else { "" };
        format!(
            "sequences={sequences} queries={queries} keys={keys} page={page}{packed}{fp8}{unaligned}{latent}{sparse}"
        )
    }
}

/// How a problem's name starts in the tuning file.
fn problem_name(pass: &str, layer: &Layer) -> String {
    let Layer {
        input,
        heads,
        kv_heads,
        head_dims: [key_size, value_size],
        dropout,
        ..
    } = layer;
    let closures = layer.changes + layer.filters;
    let side = |keys: Option<usize>| keys.map_or("all".into(), |keys| keys.to_string());
    let sees = match layer.mask {
        // Without a mask, the alignment changes no work.
        Mask {
            left: None,
            right: None,
            ..
        } => "all".into(),
        Mask { align, left, right } => format!("{},{} {align:?}", side(left), side(right)),
    };
    let invariant = if layer.is_batch_invariant {
        " batch-invariant"
    } else {
        ""
    };
    format!(
        "attention-{pass} {input} heads={heads}/{kv_heads} size={key_size}/{value_size} sees={sees} \
         closures={closures} dropout={dropout}{invariant}"
    )
}

/// The elements of a shape, or more than any memory holds.
fn volume(shape: &[usize]) -> usize {
    shape
        .iter()
        .fold(1, |volume, &extent| volume.saturating_mul(extent))
}

/// The memory of a dense output for the tuner.
fn alloc_bytes(stream: &Stream, element: Type, shape: &[usize]) -> Result<Tensor<u8>> {
    stream.alloc([volume(shape).saturating_mul(element.bytes() as usize)])
}

/// What the closures read. Unlike `AnyArguments`, a reference to it can stand beside tensors that
/// live for less long.
pub(super) trait ClosureInputs {
    fn bind<'a>(&'a self, binder: &mut Binder<'a>);
}

impl ClosureInputs for AnyArguments<'_> {
    fn bind<'a>(&'a self, binder: &mut Binder<'a>) {
        self.bind_to(binder);
    }
}

/// Stands in for the inputs where nothing is launched.
pub(super) struct NoInputs;

impl ClosureInputs for NoInputs {
    fn bind(&self, _: &mut Binder) {}
}

/// An argument of a [`Kernel`].
#[derive(Clone, Copy)]
enum Argument<'a> {
    /// The kernels' `Params`, which come last, with any lists of blocks.
    Params(
        &'a AnyBatch<'a>,
        &'a dyn ClosureInputs,
        Option<&'a Operand<'a>>,
    ),
    Tables(&'a Tables<'a>),
    Tensor(&'a Operand<'a>),
    /// A tensor of this rank that the run lacks.
    Absent(usize),
    Count(u32),
    Float(f32),
}

impl<'a> Argument<'a> {
    fn optional(tensor: &'a Option<Operand<'a>>, rank: usize) -> Self {
        tensor.as_ref().map_or(Self::Absent(rank), Self::Tensor)
    }

    fn bind(self, binder: &mut Binder<'a>) -> Result<()> {
        match self {
            Self::Params(batch, inputs, lists) => {
                batch.bind(binder)?;
                lists.map_or(Self::Absent(4), Self::Tensor).bind(binder)?;
                inputs.bind(binder);
            }
            Self::Tables(tables) => tables.bind(binder),
            Self::Tensor(tensor) => tensor.bind(binder)?,
            Self::Absent(rank) => bind_absent(binder, rank),
            Self::Count(count) => _ = binder.scalar(count),
            Self::Float(value) => _ = binder.scalar(value),
        }
        Ok(())
    }
}

/// Launches one of attention's kernels.
///
/// # Safety
/// The arguments must be the kernel's parameters, in order: tensors of its ranks and of the types
/// that the layer and the flags name, borrowed for writing where it writes, and the inputs that the
/// closures declare.
unsafe fn launch(
    launcher: &mut Launcher,
    attention: &AnyAttention,
    kernel: Kernel,
    flags: BatchFlags,
    arguments: &[Argument],
) -> Result<()> {
    let trace = |target| kernel.trace(target, attention, flags);
    let mut bind = |binder: &mut _| {
        arguments
            .iter()
            .try_for_each(|argument| argument.bind(binder))
    };
    // SAFETY: the language checks every access against the tensors that the kernel declares, which
    // the caller gives.
    unsafe { launcher.launch_ir((kernel, flags), &trace, &mut bind) }
}
