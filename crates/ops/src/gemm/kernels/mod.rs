//! The kernels that a GEMM launches.

mod group_table;
mod pack;
mod product;
mod quantize;
mod reorder;

pub(super) use group_table::group_table_shape;
pub(super) use pack::{LONG_ROW, gemm_pack, packed_shape};
pub(super) use product::gemm_reduce_split_k;
use warploom_runtime::Result;
use warploom_runtime::lang::{Element, Factor, Target, e4m3, ir};

use super::totals::gemm_totals;
use super::{Config, Format, Gemm, Input};
use crate::quantized::Activations;

/// One of a GEMM's kernels. Its *operands* are A, B, the scales and K, and its *results* are the
/// epilogue's inputs, the output, and if it has totals the subtotals of rows and of columns.
#[derive(Clone, Copy, Hash)]
pub(super) enum KernelId {
    /// Takes the sizes of the groups, M, the height of a cluster's tile, and the table.
    GroupTable,
    /// Takes A, the order of its columns, and its copy in that order.
    Reorder,
    /// Takes A and its quantised copy, and for 8 bits the scales of its rows. Those two are then the last
    /// arguments of the product.
    Quantize(Activations),
    /// Takes A, its copy, B and its copy.
    Pack,
    /// Takes the operands, the results, and if it is grouped the table of groups.
    Fused { config: Config, aligned: bool },
    /// Takes the operands and the partial sums.
    SplitK(Config),
    /// Takes the partial sums and the results.
    ReduceSplitK { aligned: bool },
    /// Takes the epilogue's inputs, the subtotals, and the number of batches.
    Totals,
}

/// The part of a GEMM that depends on its types.
pub(super) trait Kernels: Send + Sync {
    fn trace(&self, id: KernelId, target: Target) -> Result<ir::Kernel>;
}

impl<T: Factor, I: Input<O>, O: Element, F: Format<T>> Kernels for Gemm<T, I, O, F> {
    fn trace(&self, id: KernelId, target: Target) -> Result<ir::Kernel> {
        Ok(match id {
            KernelId::GroupTable => group_table::gemm_groups::trace(target)?.into_ir(),
            KernelId::Reorder => {
                reorder::gemm_reorder::trace::<T>(target, self.problem.k as u32)?.into_ir()
            }
            KernelId::Quantize(to @ Activations::Fp8) => {
                quantize::gemm_quantize::trace::<T, e4m3>(target, to)?.into_ir()
            }
            KernelId::Quantize(to @ Activations::Int8) => {
                quantize::gemm_quantize::trace::<T, i8>(target, to)?.into_ir()
            }
            KernelId::Quantize(to) => quantize::gemm_round_to_mx::trace::<T>(target, to)?.into_ir(),
            KernelId::Pack => pack::gemm_pack::trace::<T, F::B>(target)?.into_ir(),
            KernelId::Fused { config, aligned } => {
                product::gemm::trace(target, self, config, aligned)?.into_ir()
            }
            KernelId::SplitK(config) => {
                product::gemm_split_k::trace(target, &self.format, self.arithmetic(), config)?
                    .into_ir()
            }
            KernelId::ReduceSplitK { aligned } => {
                product::gemm_reduce_split_k::trace(target, &self.fusion, aligned)?.into_ir()
            }
            KernelId::Totals => gemm_totals::trace::<I, O>(target)?.into_ir(),
        })
    }
}
