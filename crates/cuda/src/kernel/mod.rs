//! Loading kernels and launching them.

mod argument;
mod function;
mod launch;
mod module;
mod tensor_map;

pub use argument::Argument;
pub use function::Function;
pub use launch::{Arguments, LaunchConfig};
pub use module::Module;
pub use tensor_map::{L2Promotion, PixelWalk, Swizzle, TensorElement, TensorMap, TiledTensor};
