//! Warploom's kernel language: what a kernel author writes.
//!
//! A kernel is a Rust function that is *traced*: run once on the host, with placeholders for what
//! only the device knows. Every ordinary Rust value is therefore a compile-time constant of the
//! kernel. A [`Val`] is a device value, and a [`Var`] a device variable.
//!
//! - Memory is reached through a [`View`], whose [`Layout`] is a chain of coordinate transforms.
//! - A [`Tile`] is a matrix in registers, spread over threads by a [`Distribution`], and moved
//!   through a [`Window`].
//! - A [`Warp`] and a [`Block`] reduce, scan and select among their threads, and a [`RadixSort`] sorts.
//! - A [`SharedTile`] feeds an [`Accumulator`]'s tensor cores, a [`Pipeline`] keeps such tiles
//!   coming, and a [`Schedule`] assigns the tiles of a matrix to blocks.
//!
//! Generic types are thin shells over untyped code, so a kernel for one more type costs little to
//! build. [`AnyVal`], [`AnyVar`] and [`AnyView`] offer the same to code that serves every type.
//!
//! Everything here is an ordinary function. [`kernel`] and [`device`] only add the syntax that Rust
//! cannot overload. Functions that speak of the device panic when no kernel is being traced.

mod clock;
mod collective;
mod flow;
mod grid;
mod grid_barrier;
mod math;
mod merge;
mod parameter;
mod pipeline;
mod random;
mod report;
mod schedule;
mod shared_memory;
mod sync;
#[doc(hidden)]
pub mod syntax;
pub mod texture;
mod tile;
mod trace;
mod value;
mod view;

pub use clock::{clock_cycles, clock_nanoseconds};
pub use collective::{Bin, Block, RadixSort, Ranks, Scan, SortOrder, Threshold, Warp};
pub use flow::{
    DeviceIterator, Label, Range, branch, break_loop, continue_loop, exit, range, range_inclusive,
    repeat, repeat_while, unroll, when,
};
pub use grid::{
    WARP, WARPGROUP, await_predecessors, block_coordinates, block_index, block_size, cluster_rank,
    grid_shape, hoist_invariants, lane_index, overlap_launch, release_successors, resident_blocks,
    set_block, set_blocks_per_sm, set_cluster, set_cooperative, set_grid, thread_coordinates,
    thread_index, warp_index, wave_index,
};
pub use grid_barrier::sync_grid;
pub use merge::{Composite, Merge, Merger, Vars};
pub use parameter::{Parameter, Signature};
pub use pipeline::{Consumers, Filling, Pipeline, Ring, Stage, Staged};
pub use random::Philox;
pub use report::{Printable, require};
pub use schedule::{Peers, Schedule, Tiling};
pub use shared_memory::{shared_scope, spare_shared_bytes};
pub use sync::{
    Mbarrier, NamedBarriers, await_cluster_start, elect_one, fence, fence_async_proxy, fence_block,
    sync_block, sync_cluster, sync_warp,
};
pub use texture::{SurfaceInOut, TextureIn};
pub use tile::{
    Accumulator, Dim, Distribution, Fragments, MmaOperand, Order, PackedVar, SharedTile, Staging,
    Tile, TileOperand, TileVar, mma_wait,
};
pub use trace::{Program, fail, target, trace};
pub use value::{
    AnyVal, AnyVar, Bits, Element, Factor, Float, Half, Integer, IntoVal, RegisterArray, Rounding,
    Scalar, Signed, Val, Var, Vector, bf16, e4m3, e5m2, f16,
};
pub use view::{
    Access, AnyView, Atomic, Coordinates, In, InOut, Layout, MAX_EXTENT, Out, OwnedCoordinates,
    OwnedIndices, ReadOnly, ReadWrite, Slide, Table, Traversal, View, Window, Writable,
    dynamic_shared, shared,
};
pub use warploom_ir::{self as ir, Architecture, Error, Eviction, Feature, Target};
pub use warploom_macros::{Merge, Parameter, device, device_closure, kernel};
