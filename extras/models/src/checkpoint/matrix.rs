//! A linear layer's weights on the host: cut among ranks, stacked with others, and uploaded.

use std::borrow::Cow;
use std::ops::Range;

use anyhow::{Result, ensure};
use warploom::ops::quantized::Packed;
use warploom::prelude::*;

use super::format::{Format, Grid, Side};

/// A matrix of outputs by inputs, as its file has it.
pub(crate) struct Matrix<'a> {
    pub(super) format: Format,
    pub(super) shape: [usize; 2],
    /// The bytes of each of the format's [grids](Format::grids).
    pub(super) tensors: Vec<Cow<'a, [u8]>>,
}

impl Matrix<'_> {
    pub fn outputs(&self) -> usize {
        self.shape[0]
    }

    /// Some of its outputs, or of its inputs.
    pub fn slice(mut self, side: Side, range: Range<usize>) -> Result<Self> {
        let whole = self.shape[side as usize];
        if range.len() == whole {
            return Ok(self);
        }
        ensure!(
            side == Side::Outputs || !self.format.has_act_order(),
            "with act-order a group's inputs are scattered, so ranks cannot share them"
        );
        for (grid, tensor) in self.format.grids().into_iter().zip(&mut self.tensors) {
            let Some((axis, step)) = grid.along(side) else {
                continue;
            };
            let is_boundary = |index: usize| index.is_multiple_of(step) || index == whole;
            ensure!(
                is_boundary(range.start) && is_boundary(range.end),
                "{} keeps {step} weights together, so a rank cannot take {range:?} of {whole}",
                self.format.name()
            );
            let row_bytes = grid.extents(self.shape)[1] * grid.cell_bytes;
            let step_bytes = [row_bytes, grid.cell_bytes][axis];
            let kept = range.start / step * step_bytes..range.end.div_ceil(step) * step_bytes;
            *tensor = match (axis, &*tensor) {
                (0, Cow::Borrowed(bytes)) => bytes[kept].into(),
                (0, Cow::Owned(bytes)) => bytes[kept].to_vec().into(),
                _ => {
                    let rows = tensor.chunks(row_bytes).map(|row| &row[kept.clone()]);
                    Vec::from_iter(rows).concat().into()
                }
            };
        }
        self.shape[side as usize] = range.len();
        Ok(self)
    }

    pub fn has_format_of(&self, other: &Self) -> bool {
        self.format.name() == other.format.name()
    }

    /// Whether one matrix can have its outputs and then those of `next`.
    pub fn stacks_on(&self, next: &Self) -> bool {
        let fits = |(index, grid): (usize, Grid)| match grid.along(Side::Outputs) {
            Some((_, step)) => self.outputs().is_multiple_of(step),
            None => self.tensors[index] == next.tensors[index],
        };
        self.has_format_of(next) && self.format.grids().into_iter().enumerate().all(fits)
    }

    /// The shape of these matrices when they are stacked, and its format unless that is dense.
    pub fn stacked(stack: &[Self]) -> Result<([usize; 2], Option<Packed>)> {
        let shape = [stack.iter().map(Self::outputs).sum(), stack[0].shape[1]];
        Ok((shape, stack[0].format.packed(shape)?))
    }

    /// Copies one of the tensors of these matrices, which [stack](Self::stacks_on), to the bytes of
    /// that of the whole. Each goes from its file straight to its place.
    pub fn upload(
        stream: &Stream,
        stack: &[Self],
        tensor: usize,
        whole: TensorViewMut<u8>,
    ) -> Result<()> {
        let grid = stack[0].format.grids()[tensor];
        let Some((axis, _)) = grid.along(Side::Outputs) else {
            return Ok(stream.copy_from_host(&stack[0].tensors[tensor], whole)?);
        };
        let [rows, columns] = grid.extents(Self::stacked(stack)?.0);
        let mut rest = whole.reshape([rows, columns, grid.cell_bytes])?;
        for matrix in stack {
            let [own, after] = rest.split_at(axis, grid.extents(matrix.shape)[axis])?;
            stream.copy_from_host(&matrix.tensors[tensor], own)?;
            rest = after;
        }
        Ok(())
    }
}
