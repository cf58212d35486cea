//! Runs Warploom's kernels, on a GPU or on the simulator.
//!
//! A [`Device`] compiles a traced kernel into a [`Kernel`]. A [`Stream`] makes [`Tensor`]s and
//! takes launches, whose arguments rustc checks against the kernel's parameters. Work on different
//! streams is ordered wherever it touches the same memory.

mod argument;
mod backend;
mod compiled;
mod device;
#[cfg(feature = "dlpack")]
pub mod dlpack;
mod error;
mod event;
mod graph;
mod image;
mod kernel;
mod shape;
mod staging;
mod stream;
mod tensor;
mod texture;
mod view;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use argument::{AnyArguments, Argument, Arguments, Binder, Borrow, SameElement, TensorInfo};
pub use compiled::CompiledKernel;
pub use device::Device;
pub use error::{Error, Result};
pub use event::Event;
pub use graph::Graph;
pub use image::Image;
pub use kernel::Kernel;
pub use staging::Staging;
pub use stream::Stream;
pub use tensor::Tensor;
pub use texture::{Surface, Texture};
pub use view::{TensorView, TensorViewMut};
#[cfg(feature = "amd")]
pub use warploom_amdgpu as amdgpu;
pub use warploom_cuda as cuda;
#[cfg(feature = "amd")]
pub use warploom_hip as hip;
pub use warploom_lang as lang;
pub use warploom_ptx as ptx;
pub use warploom_sim as sim;

/// No lock here guards a state that a panic could leave half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
