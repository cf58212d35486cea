//! The launches of the forward pass, and their workspace.

use smallvec::SmallVec;
use warploom_runtime::Result;
use warploom_runtime::lang::ir::Type;

use super::Argument::{self, Absent, Count, Params, Tensor};
use super::forward::Args;
use super::launch;
use crate::attention::Config;
use crate::attention::batch::{BatchFlags, Sizes};
use crate::attention::heuristic::Parts;
use crate::attention::kernels::{Kernel, Launch, PLANES, TRANSPOSED_KEYS, needs_repair, smem_dim};
use crate::attention::problem::AnyAttention;
use crate::{Launcher, Operand};

/// The launches of one run.
pub(super) struct Launches<'a, 'p, 'w> {
    pub(super) launcher: &'a mut Launcher<'p, 'w>,
    pub(super) attention: &'a AnyAttention,
    pub(super) flags: BatchFlags,
    pub(super) args: &'a Args<'a>,
    pub(super) block_lists: Option<Operand<'w>>,
}

/// An output, a row max and a row sum in the workspace, with these first two axes as one.
struct Partials<'w> {
    tensors: [Operand<'w>; 3],
    slots: [usize; 2],
}

impl<'w> Launches<'_, '_, 'w> {
    /// Gives a kernel its own arguments, and then the batch.
    ///
    /// # Safety
    /// They must be the parameters that it has before its `Params`.
    unsafe fn with_batch(
        &mut self,
        kernel: Kernel,
        flags: BatchFlags,
        own: &[Argument],
    ) -> Result<()> {
        let batch = Params(
            &self.args.batch,
            self.args.inputs,
            self.block_lists.as_ref(),
        );
        let arguments = SmallVec::<[_; 8]>::from_iter(own.iter().copied().chain([batch]));
        // SAFETY: the caller's promise.
        unsafe { launch(self.launcher, self.attention, kernel, flags, &arguments) }
    }

    fn partials(&mut self, slots: [usize; 2], tokens: usize) -> Result<Partials<'w>> {
        let [.., heads, size] = self.args.batch.out_shape(&self.attention.layer);
        let all = slots[0].saturating_mul(slots[1]);
        let mut take = |shape: &[usize]| Operand::in_workspace(self.launcher, Type::F32, shape);
        let tensors = [
            take(&[all, tokens, heads, size])?,
            take(&[all, heads, tokens])?,
            take(&[all, heads, tokens])?,
        ];
        Ok(Partials { tensors, slots })
    }

    /// Writes the keys and values to the workspace as a configuration's kernel takes them, if it does
    /// not take them as they are.
    pub(super) fn prepare(&mut self, config: Config, sizes: Sizes) -> Result<Vec<Operand<'w>>> {
        let layer = &self.attention.layer;
        let [batch, tokens] = match self.flags.varlen_k {
            true => [1, self.args.batch.k.shape()[1]],
            false => [sizes.sequences, sizes.keys],
        };
        let mut take = |ty, shape: [usize; 4]| Operand::in_workspace(self.launcher, ty, &shape);
        let (kernel, tensors) = match layer.input {
            Type::F32 if config.is_hopper() => {
                let shape = |size: usize| {
                    [
                        batch,
                        tokens,
                        PLANES * layer.kv_heads,
                        size.next_multiple_of(8),
                    ]
                };
                let [k, v] = layer.head_dims.map(|size| take(Type::BF16, shape(size)));
                (Kernel::Split, vec![k?, v?])
            }
            Type::E4M3 if config.is_hopper() => {
                let keys = TRANSPOSED_KEYS as usize;
                let tiles = tokens.div_ceil(keys)
                    + if self.flags.varlen_k {
                        sizes.sequences
                    } else {
                        0
                    };
                let rows = tiles * smem_dim(layer.head_dims[1]) as usize;
                (
                    Kernel::Transpose,
                    vec![take(Type::E4M3, [batch, layer.kv_heads, rows, keys])?],
                )
            }
            _ => return Ok(Vec::new()),
        };
        // SAFETY: these are its parameters.
        unsafe {
            self.with_batch(
                kernel,
                self.flags,
                &Vec::from_iter(tensors.iter().map(Tensor)),
            )
        }?;
        Ok(tensors)
    }

    /// One kernel whose tiles take all their keys. It has `more` tensors from an earlier launch: those
    /// that were [prepared](Self::prepare), or the list of its sequences.
    pub(super) fn whole(&mut self, config: Config, more: &[Operand]) -> Result<()> {
        let Args { out, lse, .. } = self.args;
        let mut own = SmallVec::<[_; 4]>::from_iter([Tensor(out), Argument::optional(lse, 3)]);
        own.extend(more.iter().map(Tensor));
        // SAFETY: these are its parameters, since each configuration comes with what it takes.
        unsafe { self.with_batch(Kernel::Forward(config, Launch::Whole), self.flags, &own) }
    }

    /// Each split writes results of its own, and a second kernel combines them.
    pub(super) fn split_kv(&mut self, config: Config) -> Result<()> {
        let [rows, tokens, ..] = self.args.batch.q_shape();
        let partials = self.partials([config.splits() as usize, rows], tokens)?;
        let [out, row_max, row_sum] = partials.tensors.each_ref().map(Tensor);
        // The number of splits is an argument, so one kernel serves them all.
        let kernel = Kernel::Forward(config.with_splits(2), Launch::SplitKv);
        let flags = BatchFlags {
            has_lse: false,
            aligned_outputs: true,
            ..self.flags
        };
        // SAFETY: these are its parameters.
        unsafe {
            self.with_batch(
                kernel,
                flags,
                &[out, row_max, row_sum, Count(config.splits())],
            )
        }?;
        self.combine(partials, None, None, &None)
    }

    /// The sequences with few queries in a balanced schedule, and then any others with their own
    /// configuration.
    pub(super) fn balanced(
        &mut self,
        short: Config,
        parts: Parts,
        sequences: usize,
        long: Option<Config>,
    ) -> Result<()> {
        let Args { out, lse, .. } = self.args;
        let partials = self.partials([parts.count, 2], parts.most_queries)?;
        let mut table = |shape: [usize; 2]| Operand::in_workspace(self.launcher, Type::U32, &shape);
        let cuts = table([parts.count, 3])?;
        let list = long.map(|_| table([sequences + 1, 2])).transpose()?;

        let mut own = SmallVec::<[_; 7]>::from_iter([Tensor(out), Argument::optional(lse, 3)]);
        own.extend(partials.tensors.iter().chain([&cuts]).map(Tensor));
        let kernel = Kernel::Forward(short, Launch::Balanced);
        // SAFETY: these are its parameters.
        unsafe { self.with_batch(kernel, self.flags, &own) }?;
        drop(own);
        self.combine(partials, Some(cuts), long, &list)?;
        long.map_or(Ok(()), |long| self.whole(long, list.as_slice()))
    }

    fn combine(
        &mut self,
        partials: Partials,
        cuts: Option<Operand>,
        long: Option<Config>,
        list: &Option<Operand>,
    ) -> Result<()> {
        let Args {
            batch, out, lse, ..
        } = self.args;
        let tensors = partials
            .tensors
            .map(|tensor| tensor.split_into(0, partials.slots));
        let [partial_out, row_max, row_sum] = tensors.each_ref().map(Tensor);
        let query_offsets = batch.extras.tables.query_offsets.map(Operand::from);
        let arguments = [
            partial_out,
            row_max,
            row_sum,
            Argument::optional(&cuts, 2),
            Argument::optional(list, 2),
            Argument::optional(&query_offsets, 1),
            Tensor(out),
            Argument::optional(lse, 3),
        ];
        let kernel = Kernel::Combine {
            has_cuts: cuts.is_some(),
            long,
        };
        // SAFETY: these are its parameters.
        unsafe {
            launch(
                self.launcher,
                self.attention,
                kernel,
                self.flags,
                &arguments,
            )
        }
    }

    /// The last launch, if those of this configuration may have multiplied keys that no query sees.
    pub(super) fn repair(&mut self, config: Config) -> Result<()> {
        if !needs_repair(&self.attention.layer, self.flags, config) {
            return Ok(());
        }
        let flags = BatchFlags {
            has_lse: false,
            ..self.flags
        };
        // SAFETY: these are its parameters.
        unsafe {
            self.with_batch(
                Kernel::ForwardRepair,
                flags,
                &[Tensor(&self.args.out), Absent(3)],
            )
        }
    }
}
