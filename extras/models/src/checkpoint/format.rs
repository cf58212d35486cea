//! The formats of weights, and how each lies in its tensors.

use std::str::FromStr;

use anyhow::{Context, Result};
use warploom::lang::ir::Type;
use warploom::ops::quantized::{
    Awq, Blocks, CompressedTensors, Fp8, Fp8Scales, Gptq, Packed, Scheme, gguf,
};

/// How a matrix is stored.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "they are the library's schemes")]
pub enum Format {
    Bf16,
    Gguf(Blocks),
    Gptq(Gptq),
    Awq(Awq),
    CompressedTensors(CompressedTensors),
    Fp8(Fp8),
}

/// A side of a linear layer's matrix, and its index in the shape.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Side {
    Outputs,
    Inputs,
}

/// One axis of a stored tensor: the side that it runs along, and the weights that a step spans.
/// With none, it has one step.
pub(super) type Axis = Option<(Side, usize)>;

/// A stored tensor as a row-major grid of cells.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    pub axes: [Axis; 2],
    pub cell_bytes: usize,
}

impl Grid {
    /// Its rows and columns, for a matrix of this shape.
    pub fn extents(self, shape: [usize; 2]) -> [usize; 2] {
        let extent = |(side, step)| shape[side as usize].div_ceil(step);
        self.axes.map(|axis| axis.map_or(1, extent))
    }

    pub fn byte_len(self, shape: [usize; 2]) -> usize {
        let [rows, columns] = self.extents(shape);
        rows * columns * self.cell_bytes
    }

    /// Which of its axes runs along a side, and the weights that a step spans.
    pub fn along(self, side: Side) -> Option<(usize, usize)> {
        (0..2).find_map(|axis| {
            let (own, step) = self.axes[axis]?;
            (own == side).then_some((axis, step))
        })
    }
}

impl Format {
    fn scheme(self) -> Option<Box<dyn Scheme>> {
        Some(match self {
            Self::Bf16 => return None,
            Self::Gguf(scheme) => Box::new(scheme),
            Self::Gptq(scheme) => Box::new(scheme),
            Self::Awq(scheme) => Box::new(scheme),
            Self::CompressedTensors(scheme) => Box::new(scheme),
            Self::Fp8(scheme) => Box::new(scheme),
        })
    }

    /// Formats that decode differently have different names.
    pub fn name(self) -> String {
        self.scheme().map_or("bf16".into(), |scheme| scheme.name())
    }

    /// The library's description of such a matrix, unless it is dense.
    pub(super) fn packed(self, [n, k]: [usize; 2]) -> warploom::Result<Option<Packed>> {
        let packed = |scheme| Packed::from_box(scheme, n, k);
        self.scheme().map(packed).transpose()
    }

    pub(super) fn has_act_order(self) -> bool {
        self.scheme()
            .is_some_and(|scheme| scheme.encoding().has_group_indices)
    }

    /// Those of its tensors, in the order that `Packed::pack` takes them.
    pub(super) fn grids(self) -> Vec<Grid> {
        let outputs = |step: u32| Some((Side::Outputs, step as usize));
        let inputs = |step: u32| Some((Side::Inputs, step as usize));
        let grid = |axes, cell_bytes: u32| Grid {
            axes,
            cell_bytes: cell_bytes as usize,
        };
        let words = |axes| grid(axes, 4);
        let mut grids = match self {
            Self::Bf16 => vec![grid([outputs(1), inputs(1)], 2)],
            Self::Gguf(blocks) => vec![grid([outputs(1), inputs(blocks.weights)], blocks.bytes)],
            Self::Gptq(gptq) => {
                let groups = gptq.group.and_then(inputs);
                vec![
                    words([inputs(32 / gptq.bits), outputs(1)]),
                    grid([groups, outputs(1)], gptq.scales.bytes()),
                    words([groups, outputs(32 / gptq.bits)]),
                ]
            }
            Self::Awq(awq) => {
                let groups = awq.group.and_then(inputs);
                vec![
                    words([inputs(1), outputs(8)]),
                    grid([groups, outputs(1)], awq.scales.bytes()),
                    words([groups, outputs(8)]),
                ]
            }
            Self::CompressedTensors(scheme) => {
                let groups = scheme.group.and_then(inputs);
                let mut grids = vec![
                    words([outputs(1), inputs(32 / scheme.bits)]),
                    grid([outputs(1), groups], scheme.scales.bytes()),
                ];
                let zeros = words([outputs(32 / scheme.bits), groups]);
                grids.extend((!scheme.is_symmetric).then_some(zeros));
                grids
            }
            Self::Fp8(fp8) => {
                let scales = match fp8.granularity {
                    Fp8Scales::Tensor => [None, None],
                    Fp8Scales::Row => [outputs(1), None],
                    Fp8Scales::Block([rows, columns]) => [outputs(rows), inputs(columns)],
                };
                vec![
                    grid([outputs(1), inputs(1)], 1),
                    grid(scales, fp8.scales.bytes()),
                ]
            }
        };
        grids.extend(self.has_act_order().then_some(words([inputs(1), None])));
        grids
    }
}

/// `bf16`, one of GGUF's types, or the usual form of `gptq`, `awq`, `int4` or `fp8`.
impl FromStr for Format {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        let group = Some(128);
        Ok(match name {
            "bf16" => Self::Bf16,
            "gptq" => Self::Gptq(Gptq {
                bits: 4,
                group,
                scales: Type::F16,
                act_order: false,
                is_v2: false,
            }),
            "awq" => Self::Awq(Awq {
                group,
                scales: Type::F16,
            }),
            "int4" => Self::CompressedTensors(CompressedTensors {
                bits: 4,
                group,
                scales: Type::BF16,
                is_symmetric: true,
                act_order: false,
            }),
            "fp8" => Self::Fp8(Fp8 {
                element: Type::E4M3,
                scales: Type::BF16,
                granularity: Fp8Scales::Row,
            }),
            _ => Self::Gguf(gguf::named(&name.to_uppercase()).with_context(|| {
                let known = gguf::ALL.map(|format| format.name).join(", ");
                format!("the formats are bf16, gptq, awq, int4, fp8, {known}")
            })?),
        })
    }
}
