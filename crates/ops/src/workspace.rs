//! Memory that a plan keeps for the results between its kernels.

use std::sync::{Mutex, PoisonError};

use warploom_runtime::lang::Element;
use warploom_runtime::lang::ir::Type;
use warploom_runtime::{Borrow, Result, Stream, Tensor, TensorViewMut, ensure};

use crate::rows::Operand;

/// It grows to the largest run so far. Runs on different streams take turns at it.
#[derive(Debug)]
pub(crate) struct Workspace<T = u8>(Mutex<Option<Tensor<T>>>);

impl<T> Default for Workspace<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T: Element> Workspace<T> {
    /// Lends `len` elements or more.
    pub(crate) fn lend(
        &self,
        stream: &Stream,
        len: usize,
        work: impl FnOnce(TensorViewMut<T>) -> Result<()>,
    ) -> Result<()> {
        let mut workspace = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let context = stream.cuda().map(|stream| stream.context());
        let is_there = |tensor: &Tensor<T>| {
            tensor.buffer().map(|buffer| buffer.allocation().context().clone()).as_ref() == context
        };
        let workspace = match &mut *workspace {
            Some(workspace) if workspace.len() >= len && is_there(workspace) => workspace,
            slot => slot.insert(stream.alloc([len])?),
        };
        work(workspace.view_mut())
    }
}

impl Workspace {
    /// Lends `len` bytes or more: the caller's, if any are `given`.
    pub(crate) fn lend_unless(
        &self,
        given: Option<TensorViewMut<u8>>,
        operation: &'static str,
        stream: &Stream,
        len: usize,
        work: impl FnOnce(TensorViewMut<u8>) -> Result<()>,
    ) -> Result<()> {
        let Some(given) = given else { return self.lend(stream, len, work) };
        let [has] = given.shape();
        ensure!(has >= len, operation, "the workspace has {has} bytes, and this run needs {len}");
        let is_fit = given.view().is_dense() && given.view().address().is_multiple_of(16);
        ensure!(is_fit, operation, "the workspace must be dense, and start on 16 bytes");
        work(given)
    }

    /// Lends a dense tensor of one shape for each of these types.
    pub(crate) fn tensors(
        &self,
        stream: &Stream,
        types: &[Type],
        shape: &[usize],
        work: impl FnOnce(Vec<Operand>) -> Result<()>,
    ) -> Result<()> {
        // Each has room for the widest type, and starts on a vector.
        let bytes = shape.iter().fold(8usize, |bytes, &extent| bytes.saturating_mul(extent)).saturating_add(15) & !15;
        self.lend(stream, bytes.saturating_mul(types.len()), |all| {
            let (address, memory) = (all.view().address(), Borrow::from(all));
            work(
                (0..)
                    .zip(types)
                    .map(|(index, &ty)| Operand::dense(ty, Some(memory), address + index * bytes as u64, shape))
                    .collect(),
            )
        })
    }
}
