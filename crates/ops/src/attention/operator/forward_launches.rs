//! The launches of the forward pass, and their workspace.

use smallvec::SmallVec;
use warploom_runtime::Result;
use warploom_runtime::lang::ir::Type;

use super::Argument::{self, Absent, Count, Params, Tensor};
use super::forward::Args;
use super::launch;
use crate::attention::Config;
use crate::attention::batch::BatchFlags;
use crate::attention::heuristic::Parts;
use crate::attention::kernels::{Kernel, Launch, needs_repair};
use crate::attention::problem::AnyAttention;
use crate::{Launcher, Operand};

/// The launches of one run.
pub(super) struct Launches<'a, 'p, 'w> {
    pub(super) launcher: &'a mut Launcher<'p, 'w>,
    pub(super) attention: &'a AnyAttention,
    pub(super) flags: BatchFlags,
    pub(super) args: &'a Args<'a>,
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
        let batch = Params(&self.args.batch, self.args.inputs);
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

    /// One kernel whose tiles take all their keys, of all sequences or of the `listed` ones.
    pub(super) fn whole(&mut self, config: Config, listed: Option<&Operand>) -> Result<()> {
        let Args { out, lse, .. } = self.args;
        let mut own = SmallVec::<[_; 3]>::from_iter([Tensor(out), Argument::optional(lse, 3)]);
        own.extend(listed.map(Tensor));
        // SAFETY: these are its parameters, since only a balanced configuration comes with a list.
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
        self.combine(partials, None)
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
        let mut table = |rows| Operand::in_workspace(self.launcher, Type::U32, &[rows, 2]);
        let cuts = table(parts.count)?;
        let list = long.map(|_| table(sequences + 1)).transpose()?;

        let mut own = SmallVec::<[_; 7]>::from_iter([Tensor(out), Argument::optional(lse, 3)]);
        own.extend(
            partials
                .tensors
                .iter()
                .chain([&cuts])
                .chain(&list)
                .map(Tensor),
        );
        let kernel = Kernel::Forward(short, Launch::Balanced { long });
        // SAFETY: these are its parameters.
        unsafe { self.with_batch(kernel, self.flags, &own) }?;
        drop(own);
        if parts.count > 0 {
            self.combine(partials, Some(cuts))?;
        }
        long.map_or(Ok(()), |long| self.whole(long, list.as_ref()))
    }

    fn combine(&mut self, partials: Partials, cuts: Option<Operand>) -> Result<()> {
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
            Argument::optional(&query_offsets, 1),
            Tensor(out),
            Argument::optional(lse, 3),
        ];
        let kernel = Kernel::Combine {
            has_cuts: cuts.is_some(),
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
