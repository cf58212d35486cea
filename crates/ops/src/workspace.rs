//! Memory that a plan keeps for the results between its kernels.

use std::sync::{Mutex, PoisonError};

use warploom_runtime::lang::Element;
use warploom_runtime::lang::ir::Type;
use warploom_runtime::{Borrow, Result, Stream, Tensor, TensorViewMut, ensure};

use crate::rows::Operand;

/// It grows to the largest run so far. Runs on different streams take turns at it.
///
/// A graph keeps the tensor that it captured to itself while it lives. A replay takes no turn, so it could come between
/// two kernels of another run.
#[derive(Debug)]
pub(crate) struct Workspace<T = u8>(Mutex<Vec<Tensor<T>>>);

impl<T> Default for Workspace<T> {
    fn default() -> Self {
        Self(Mutex::default())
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
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let context = stream.cuda().map(|stream| stream.context());
        let is_there = |tensor: &Tensor<T>| tensor.buffer().map(|buffer| buffer.allocation().context()) == context;
        let free = all.extract_if(.., |tensor| !stream.shares_with_a_graph(tensor));
        let largest = free.filter(|tensor| tensor.len() >= len && is_there(tensor)).max_by_key(Tensor::len);
        let mut workspace = largest.map_or_else(|| stream.alloc([len]), Ok)?;
        let outcome = work(workspace.view_mut());
        all.push(workspace);
        outcome
    }

    /// Lends `len` elements: of the caller's, if any are `given`.
    pub(crate) fn lend_unless(
        &self,
        given: Option<TensorViewMut<T>>,
        operation: &'static str,
        stream: &Stream,
        len: usize,
        work: impl FnOnce(TensorViewMut<T>) -> Result<()>,
    ) -> Result<()> {
        let Some(given) = given else { return self.lend(stream, len, |all| work(all.slice(0, ..len)?)) };
        let ([has], unit) = (given.shape(), if size_of::<T>() == 1 { "bytes" } else { "elements" });
        ensure!(has >= len, operation, "the workspace has {has} {unit}, and this run needs {len}");
        let is_fit = given.view().is_dense() && given.view().address().is_multiple_of(16);
        ensure!(is_fit, operation, "the workspace must be dense, and start on 16 bytes");
        work(given.slice(0, ..len)?)
    }
}

impl Workspace {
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

/// The memory in which row operators keep the results between their kernels. Each plan has one, and a run takes yours in
/// its place [with its output](crate::Sink::workspace): one for all of a model's plans, say, or one for each stream so that
/// their runs need not take turns.
///
/// It grows to the largest run so far, [`warm`](crate::warm) reserves it, and dropping it frees it.
#[derive(Debug, Default)]
pub struct RowWorkspace {
    /// For what a whole line gives, and for what each part of one does. A run may need both at once.
    pub(crate) lines: Workspace,
    pub(crate) parts: Workspace,
}
