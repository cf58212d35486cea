//! Tensors of any rank and strides as the few axes that a kernel takes.

use warploom_runtime::lang::ir::Constant;
use warploom_runtime::{Device, Result};

use crate::operand::Dims;
use crate::rows::{Mode, RowKernel};
use crate::{Launcher, Operand};

/// Copies tensors as part of another operator's run.
#[derive(Debug)]
pub(crate) struct Copier(RowKernel);

impl Copier {
    pub(crate) fn new(device: &Device) -> Self {
        Self(RowKernel::new("copy", device, Mode::Pointwise, 1, |row| {
            row.each(|item| item.copy(0, 1))
        }))
    }

    pub(crate) fn copy(&self, launcher: &mut Launcher, from: &Operand, to: &Operand) -> Result<()> {
        let slots = [Some(from.clone().read_only()), Some(to.clone())];
        self.0.launch_elementwise(launcher, &to.shape, 1, &slots)
    }

    pub(crate) fn zero(&self, launcher: &mut Launcher, tensor: &Operand) -> Result<()> {
        self.copy(
            launcher,
            &Operand::scalar(Constant::new(tensor.ty, 0)),
            tensor,
        )
    }

    /// An input with its axes [merged](Operand::merged), by way of the workspace if its strides do not allow that.
    pub(crate) fn merge<'a, 'w: 'a>(
        &self,
        launcher: &mut Launcher<'_, 'w>,
        input: &Operand<'a>,
        ranks: &[usize],
    ) -> Result<Operand<'a>> {
        if let Some(merged) = input.merged(ranks) {
            return Ok(merged);
        }
        let dense = Operand::in_workspace(launcher, input.ty, &input.shape)?;
        self.copy(launcher, input, &dense)?;
        Ok(dense
            .merged(ranks)
            .expect("a dense tensor's axes merge")
            .read_only())
    }
}

impl Operand<'_> {
    /// The same elements with each run of so many axes as one, if they are in memory and their
    /// strides allow it.
    pub(crate) fn merged(&self, ranks: &[usize]) -> Option<Self> {
        self.memory?;
        let mut axes = std::iter::zip(&self.shape, &self.strides);
        let mut shape = Dims::new();
        let mut strides = Dims::new();
        for &rank in ranks {
            let mut merged_extent = 1usize;
            let mut merged_stride = 0;
            for (&extent, &stride) in axes.by_ref().take(rank).filter(|(extent, _)| **extent != 1) {
                let follows = merged_extent == 1 || merged_stride == stride.wrapping_mul(extent);
                if !follows && !self.is_empty() {
                    return None;
                }
                merged_extent = merged_extent.saturating_mul(extent);
                merged_stride = stride;
            }
            shape.push(merged_extent);
            strides.push(merged_stride);
        }
        Some(Self {
            shape,
            strides,
            ..self.clone()
        })
    }

    /// The new axis `i` is the old axis `order[i]`.
    pub(crate) fn permuted(&self, order: &[usize]) -> Self {
        let permuted = |numbers: &Dims| order.iter().map(|&axis| numbers[axis]).collect();
        Self {
            shape: permuted(&self.shape),
            strides: permuted(&self.strides),
            ..self.clone()
        }
    }
}
