//! Holds the simulator and the GPU to the IR's meaning: each operation is checked against a result
//! from the host.
//!
//! With `WARPLOOM_PTX_DIR` set, the PTX or the LLVM IR of every kernel is also written there, for
//! `cargo xtask ptxas` and `cargo xtask amdgpu`.

mod atomics;
mod coverage;
mod expressions;
mod flow;
mod grid;
mod kit;
mod matrices;
mod mbarriers;
mod memory;
mod programs;
mod reference;
mod reports;
mod runtime;
mod textures;
mod tma;
mod trial;
mod warps;
mod waves;

use std::process::ExitCode;

use warploom_runtime::lang::ir::{
    Address, Atomic, Binary, Caching, Clock, Compare, Eviction, Expr, Fence, Op, Shuffle, Special,
    Target, Unary, Vote, WgmmaA,
};
use warploom_stand_in::{AmdMachine, Driver};
use warploom_testing::Suite;

use crate::coverage::Item::{E, O};
use crate::coverage::covering;

/// The oldest target has its own spelling of some expressions, and the newest has all types.
const OLD_AND_NEW: &[Target] = &[Target::SM_75, Target::SM_90A];
const TURING: &[Target] = &[Target::SM_75];
const AMPERE: &[Target] = &[Target::SM_80];
const HOPPER: &[Target] = &[Target::SM_90A];
const AMD: &[Target] = &[Target::GFX942, Target::GFX1100, Target::GFX1201];

/// With `WARPLOOM_HOST_AS` set to one of AMD's targets, the host stands in for that GPU: it runs each
/// kernel's LLVM IR, compiled by the tools in the folder `WARPLOOM_LLVM`.
fn stand_in() -> Option<Driver> {
    Some(Driver::install_amd(AmdMachine {
        architecture: std::env::var("WARPLOOM_HOST_AS").ok()?,
        llvm: Some(std::env::var_os("WARPLOOM_LLVM").unwrap_or_default().into()),
        ..AmdMachine::default()
    }))
}

fn main() -> ExitCode {
    let _stand_in = stand_in();
    let mut suite = Suite::default();
    covering! { suite;
        &[OLD_AND_NEW, AMD].concat(), expressions::unary => [
            O(Op::Let(_)),
            E(Expr::Argument(_)),
            E(Expr::Unary(Unary::Neg, _)),
            E(Expr::Unary(Unary::Abs, _)),
            E(Expr::Unary(Unary::Not, _)),
            E(Expr::Unary(Unary::CountOnes, _)),
            E(Expr::Unary(Unary::LeadingZeros, _)),
            E(Expr::Unary(Unary::ReverseBits, _)),
            E(Expr::Unary(Unary::Sqrt, _)),
            E(Expr::Unary(Unary::Floor, _)),
            E(Expr::Unary(Unary::Ceil, _)),
            E(Expr::Unary(Unary::Trunc, _)),
            E(Expr::Unary(Unary::RoundEven, _)),
            E(Expr::Unary(Unary::Exp2Approx, _)),
            E(Expr::Unary(Unary::Log2Approx, _)),
            E(Expr::Unary(Unary::RecipApprox, _)),
            E(Expr::Unary(Unary::RsqrtApprox, _)),
            E(Expr::Unary(Unary::SinApprox, _)),
            E(Expr::Unary(Unary::CosApprox, _)),
            E(Expr::Unary(Unary::TanhApprox, _)),
        ];
        &[TURING, AMD].concat(), expressions::arithmetic => [
            E(Expr::Binary(Binary::Add, ..)),
            E(Expr::Binary(Binary::Sub, ..)),
            E(Expr::Binary(Binary::Mul, ..)),
            E(Expr::Binary(Binary::MulHigh, ..)),
            E(Expr::Fma(..)),
        ];
        &[TURING, AMD].concat(), expressions::bytes => [E(Expr::PermuteBytes(..)), E(Expr::Binary(Binary::AbsDiffBytes, ..))];
        &[AMPERE, AMD].concat(), expressions::pairs => [E(Expr::FmaPairs(..))];
        AMPERE, expressions::maxima_of_pairs => [E(Expr::MaxPairs(..))];
        &[TURING, AMD].concat(), expressions::division => [E(Expr::Binary(Binary::Div, ..)), E(Expr::Binary(Binary::Rem, ..))];
        &[OLD_AND_NEW, AMD].concat(), expressions::extremes => [E(Expr::Binary(Binary::Min, ..)), E(Expr::Binary(Binary::Max, ..))];
        &[TURING, AMD].concat(), expressions::logic => [
            E(Expr::Binary(Binary::And, ..)),
            E(Expr::Binary(Binary::Or, ..)),
            E(Expr::Binary(Binary::Xor, ..)),
            E(Expr::Binary(Binary::Shl, ..)),
            E(Expr::Binary(Binary::Shr, ..)),
        ];
        &[TURING, AMD].concat(), expressions::comparisons => [
            E(Expr::Compare(Compare::Eq, ..)),
            E(Expr::Compare(Compare::Ne, ..)),
            E(Expr::Compare(Compare::Lt, ..)),
            E(Expr::Compare(Compare::Le, ..)),
        ];
        &[TURING, AMD].concat(), expressions::selections => [E(Expr::Select(..))];
        &[OLD_AND_NEW, AMD].concat(), expressions::casts => [E(Expr::Cast(_))];
        &[TURING, AMD].concat(), expressions::bit_moves => [E(Expr::Bitcast(_)), E(Expr::Pack(..)), E(Expr::Extract(..))];
        &[OLD_AND_NEW, AMD].concat(), expressions::chains => [];

        &[TURING, AMD].concat(), flow::branches => [O(Op::If { .. }), O(Op::Get { .. }), O(Op::Set { .. })];
        &[TURING, AMD].concat(), flow::counted_loops => [O(Op::For { .. })];
        &[TURING, AMD].concat(), flow::breaks_and_continues => [O(Op::Loop { .. }), O(Op::Break), O(Op::Continue)];
        &[TURING, AMD].concat(), flow::exits => [O(Op::Exit)];
        &[OLD_AND_NEW, AMD].concat(), programs::simplification_keeps_results => [];

        &[TURING, AMD].concat(), memory::global => [
            O(Op::Load { address: Address::Global(_), caching: Caching::Plain, .. }),
            O(Op::Load { caching: Caching::ReadOnly, .. }),
            O(Op::Load { caching: Caching::Coherent, .. }),
            O(Op::Store { address: Address::Global(_), .. }),
            O(Op::Prefetch { .. }),
        ];
        &[TURING, AMD].concat(), memory::shared => [
            O(Op::Load { address: Address::Shared(_), .. }),
            O(Op::Store { address: Address::Shared(_), .. }),
        ];
        HOPPER, memory::cluster => [
            O(Op::Load { address: Address::Cluster { .. }, .. }),
            O(Op::Store { address: Address::Cluster { .. }, .. }),
            O(Op::ClusterBarrier { relaxed: false }),
        ];
        &[OLD_AND_NEW, AMD].concat(), memory::all_shared_memory_is_usable => [];
        &[TURING, AMD].concat(), memory::dynamic_shared_memory_is_reused => [O(Op::ReleaseShared { .. })];
        AMPERE, memory::async_copies => [O(Op::CopyAsync { .. }), O(Op::CopyCommit), O(Op::CopyWait { .. })];

        &[TURING, AMD].concat(), atomics::global => [
            O(Op::Atomic { op: Atomic::Add, .. }),
            O(Op::Atomic { op: Atomic::Min, .. }),
            O(Op::Atomic { op: Atomic::Max, .. }),
            O(Op::Atomic { op: Atomic::And, .. }),
            O(Op::Atomic { op: Atomic::Or, .. }),
            O(Op::Atomic { op: Atomic::Xor, .. }),
            O(Op::Atomic { op: Atomic::Exchange, .. }),
            O(Op::Atomic { op: Atomic::CompareExchange(_), .. }),
        ];
        &[OLD_AND_NEW, AMD].concat(), atomics::of_16_bits => [];
        &[TURING, AMD].concat(), atomics::shared => [O(Op::Atomic { address: Address::Shared(_), .. })];
        HOPPER, atomics::cluster => [O(Op::Atomic { address: Address::Cluster { .. }, .. })];

        &[TURING, AMD].concat(), warps::shuffles => [
            O(Op::Shuffle { mode: Shuffle::Index, .. }),
            O(Op::Shuffle { mode: Shuffle::Up, .. }),
            O(Op::Shuffle { mode: Shuffle::Down, .. }),
            O(Op::Shuffle { mode: Shuffle::Xor, .. }),
        ];
        &[TURING, AMD].concat(), warps::votes => [
            O(Op::Vote { mode: Vote::All, .. }),
            O(Op::Vote { mode: Vote::Any, .. }),
            O(Op::Vote { mode: Vote::Ballot, .. }),
        ];
        &[TURING, AMD].concat(), warps::matches => [O(Op::Vote { mode: Vote::MatchAny, .. })];
        &[TURING, AMD].concat(), warps::some_lanes_exchange_without_the_rest => [];
        HOPPER, warps::election => [O(Op::Elect { .. })];
        &[TURING, AMD].concat(), warps::barriers => [
            O(Op::WarpBarrier),
            O(Op::Barrier { threads: None, .. }),
        ];
        TURING, warps::named_barriers => [
            O(Op::Barrier { threads: Some(_), wait: true, .. }),
            O(Op::Barrier { wait: false, .. }),
        ];
        &[TURING, AMD].concat(), warps::block_fence => [O(Op::Fence(Fence::Block))];
        HOPPER, warps::register_counts => [
            O(Op::SetRegisters { increase: true, .. }),
            O(Op::SetRegisters { increase: false, .. }),
        ];

        &[OLD_AND_NEW, AMD].concat(), grid::places => [
            E(Expr::Special(Special::Thread(_))),
            E(Expr::Special(Special::Block(_))),
            E(Expr::Special(Special::GridSize(_))),
            E(Expr::Special(Special::Lane)),
            E(Expr::Special(Special::Warp)),
            E(Expr::Special(Special::ClusterRank)),
        ];
        &[TURING, AMD].concat(), grid::cooperative_launch => [E(Expr::ResidentBlocks), O(Op::Fence(Fence::Device))];
        &[OLD_AND_NEW, AMD].concat(), grid::counter => [O(Op::GridCounter { .. })];
        HOPPER, grid::dependent_launch => [O(Op::AwaitPredecessors), O(Op::ReleaseSuccessors)];

        TURING, matrices::loads => [O(Op::LoadMatrix { .. })];
        HOPPER, matrices::stores => [O(Op::StoreMatrix { .. })];
        &[Target::SM_75, Target::SM_80, Target::SM_90A], matrices::mma => [O(Op::Mma { .. })];
        AMD, waves::mma => [O(Op::WaveMma { .. })];
        &[Target::GFX942], waves::shuffles => [O(Op::Shuffle { width: 64, .. })];
        &[Target::SM_89], matrices::mma_of_8_bit_floats => [];
        HOPPER, matrices::wgmma_k_major => [
            O(Op::Wgmma { a: WgmmaA::Shared(_), .. }),
            O(Op::WgmmaFence),
            O(Op::WgmmaCommit),
            O(Op::WgmmaWait { .. }),
        ];
        HOPPER, matrices::wgmma_of_other_types => [];
        HOPPER, matrices::wgmma_mn_major => [];
        HOPPER, matrices::wgmma_from_registers => [O(Op::Wgmma { a: WgmmaA::Registers(_), .. })];

        HOPPER, mbarriers::ring => [
            O(Op::MbarrierInit { .. }),
            O(Op::MbarrierArrive { rank: None, .. }),
            O(Op::MbarrierWait { .. }),
        ];
        HOPPER, mbarriers::remote_arrivals => [
            O(Op::MbarrierArrive { rank: Some(_), .. }),
            O(Op::Fence(Fence::MbarrierInit)),
        ];
        HOPPER, mbarriers::relaxed_cluster_barriers => [O(Op::ClusterBarrier { relaxed: true })];
        HOPPER, tma::loads => [
            O(Op::TmaLoad { multicast: None, eviction: Eviction::Normal, .. }),
            O(Op::TmaLoad { eviction: Eviction::First, .. }),
            O(Op::TmaLoad { eviction: Eviction::Last, .. }),
            O(Op::TmaPrefetch { .. }),
        ];
        HOPPER, tma::im2col_loads => [O(Op::TmaLoad { .. })];
        HOPPER, tma::multicast => [O(Op::TmaLoad { multicast: Some(_), .. })];
        HOPPER, tma::additions => [O(Op::TmaStore { adds: true, .. })];
        HOPPER, tma::stores => [
            O(Op::TmaStore { adds: false, .. }),
            O(Op::TmaCommit),
            O(Op::TmaWait { .. }),
            O(Op::Fence(Fence::AsyncProxy)),
        ];

        TURING, textures::geometries => [O(Op::Sample { level: None, .. })];
        TURING, textures::address_modes_and_filters => [];
        TURING, textures::texel_types => [];
        TURING, textures::mipmaps => [O(Op::Sample { level: Some(_), .. })];
        TURING, textures::surfaces => [O(Op::SurfaceLoad { .. }), O(Op::SurfaceStore { .. })];
        TURING, textures::mistakes => [];

        &[TURING, AMD].concat(), reports::faults => [O(Op::Fault { .. })];
        &[TURING, AMD].concat(), reports::a_fault_shows_the_values_of_one_thread => [];
        &[TURING, AMD].concat(), reports::prints => [O(Op::Print(_))];
        &[TURING, AMD].concat(), reports::clocks => [
            O(Op::Clock { clock: Clock::Cycles, .. }),
            O(Op::Clock { clock: Clock::Nanoseconds, .. }),
        ];
    }
    suite.host(
        "tma::a_store_to_ragged_rows_is_reported",
        tma::a_store_to_ragged_rows_is_reported,
    );
    suite.host(
        "mbarriers::a_relaxed_barrier_orders_no_more",
        mbarriers::a_relaxed_barrier_orders_no_more,
    );
    runtime::add(&mut suite);
    suite.run()
}
