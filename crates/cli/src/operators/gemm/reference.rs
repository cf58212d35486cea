//! What a benchmark of a GEMM should give.

use warploom::lang::ir::Type;
use warploom::ops::Activation;
use warploom::ops::check::Expected;
use warploom::ops::gemm::reference::{Matrix, Reference, error_per_term};
use warploom::ops::quantized::Activations;
use warploom::ops::quantized::reference::quantized_activations;

use super::{Form, GROUP, Gemm};
use crate::bench::{Samples, Values};
use crate::shape::unravel;

fn activations(gemm: &Gemm) -> Option<Activations> {
    gemm.weights.as_ref()?.packed.activations()
}

fn narrow_factor(gemm: &Gemm) -> Option<Type> {
    activations(gemm)?.factor()
}

/// What an element of A stands for.
fn a(gemm: &Gemm, inputs: &[Values], [batch, row, at]: [usize; 3]) -> f64 {
    let Gemm { m, k, .. } = *gemm;
    let stored = inputs[0].at(batch * m * k
        + if gemm.transposed[0] {
            at * m + row
        } else {
            row * k + at
        });
    if gemm.form == Form::BlockScaled {
        stored * inputs[2].at(row * k.div_ceil(GROUP) + at / GROUP)
    } else {
        stored
    }
}

/// What a column of B stands for.
fn b(gemm: &Gemm, inputs: &[Values], [batch, column]: [usize; 2]) -> Vec<f64> {
    let Gemm { n, k, .. } = *gemm;
    if let Some(weights) = &gemm.weights {
        // Beside activations of 8 bits, weights are not rounded.
        let ty = narrow_factor(gemm).map_or(gemm.ty, |_| Type::F32);
        return weights.row(&inputs[1..], column, ty);
    }
    let element = |at: usize| {
        let place = match gemm.transposed[1] {
            true => column * k + at,
            false => at * n + column,
        };
        let stored = inputs[1].at(batch * n * k + place);
        match gemm.form {
            Form::BlockScaled => {
                stored * inputs[3].at(column / GROUP * k.div_ceil(GROUP) + at / GROUP)
            }
            _ => stored,
        }
    };
    (0..k).map(element).collect()
}

fn element(gemm: &Gemm, inputs: &[Values], [batch, row, column]: [usize; 3]) -> Expected {
    let Gemm { m, n, k, .. } = *gemm;
    let epilogue = gemm.epilogue();
    let of_b = match &gemm.form {
        Form::Grouped(rows) => {
            let ends = rows.iter().scan(0, |end, &rows| {
                *end += rows as usize;
                Some(*end)
            });
            ends.take_while(|&end| end <= row).count()
        }
        _ => batch,
    };
    let a = (0..k).map(|at| a(gemm, inputs, [batch, row, at]));
    let a = match activations(gemm) {
        Some(to) => quantized_activations(to, &Vec::from_iter(a.map(|it| it as f32))),
        None => a.collect(),
    };
    let factor = narrow_factor(gemm)
        .filter(|ty| ty.is_float())
        .unwrap_or(gemm.ty);
    let b = b(gemm, inputs, [of_b, column]);
    let fused = &inputs[1 + gemm.weights.as_ref().map_or(1, |it| it.inputs())..];
    let bias = epilogue.has_bias.then(|| [fused[0].at(column)]);
    let residual = epilogue
        .has_residual
        .then(|| [fused[1].at((batch * m + row) * n + column)]);
    let reference = Reference {
        bias: bias.as_ref().map(|bias| &bias[..]),
        activation: epilogue.activation,
        residual: residual
            .as_ref()
            .map(|residual| Matrix::dense(residual, [1, 1], false)),
        error_per_term: error_per_term(factor, k, gemm.is_tf32),
        ..Reference::product(
            Matrix::dense(&a, [1, k], false),
            Matrix::dense(&b, [k, 1], false),
            k,
        )
    };
    reference.at(0, 0)
}

pub(super) fn samples(gemm: &Gemm, inputs: &[Values]) -> Samples {
    let shape = gemm.output_shape();
    Samples::of(&shape, &|index| {
        let [batch, row, column] = unravel(&shape, index)[..] else {
            unreachable!("it has three axes")
        };
        let at = |column| element(gemm, inputs, [batch, row, column]);
        if gemm.form == Form::Gated {
            at(column).gating(Activation::Silu, at(column + gemm.n / 2))
        } else {
            at(column)
        }
    })
}
