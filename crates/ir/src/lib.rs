//! Warploom's kernel IR: typed, structured, and close to what a GPU executes.
//!
//! A [`Kernel`] has two parts. The *host* part is a list of pure expressions over the caller's
//! arguments. It is evaluated at each launch ([`Kernel::prepare`]) and gives the grid, the tensor
//! maps, the checks of the arguments, and the kernel's parameters. The *body* is the program of one
//! thread: pure [`Expr`]essions in single-assignment form, mutable [`Var`]iables, and
//! [`Op`]erations in structured control flow.
//!
//! A [`Builder`] makes kernels, knowing the [`Facts`] of each integer as it goes. [`simplify`] and
//! [`verify`] come before any back end, and a kernel prints through `Display`.

mod array;
mod builder;
mod dataflow;
mod error;
pub mod eval;
mod expr;
mod facts;
mod fold;
mod geometry;
mod hazards;
mod hoist;
mod host;
mod kernel;
mod launch;
mod message;
mod op;
mod print;
mod register_copies;
mod signature;
mod simplify;
mod target;
mod types;
mod value;
mod verify;

pub use array::{SharedArray, Tensor};
pub use builder::{Builder, ScopeId};
pub use error::Error;
pub use expr::{Binary, Compare, Expr, Special, Unary};
pub use facts::Facts;
pub use geometry::Geometry;
pub use host::{HostProgram, Register, Registers};
pub use kernel::{
    Argument, Block, Config, Definition, Im2col, Kernel, Location, Requirement, Statement,
    TensorMap,
};
pub use launch::Launch;
pub use message::{Field, Format, Message, Notation};
pub use op::{
    Address, Atomic, Caching, Clock, Eviction, Fence, MatrixDescriptor, Op, Shuffle, Swizzle, Vote,
    WgmmaA,
};
pub use signature::{FAULT_RECORD_WORDS, Fault, Scalar, Signature};
pub use simplify::simplify;
pub use target::{Architecture, Feature, MissingFeature, Target, UnknownTarget, Vendor, WaveMma};
pub use types::{Constant, Type};
pub use value::{Local, Uniform, Value, Var};
pub use verify::{finalize, verify};
