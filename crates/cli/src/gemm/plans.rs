//! The GEMM plans that the commands use, behind one interface.

use warploom::Result;
use warploom::lang::ir;
use warploom::ops::gemm::{BlockScaled, Config, Format, GroupedPlan, Input, Plan, Quantized, Quantum, epilogue};
use warploom::prelude::*;

/// What follows the product, in this order.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ending {
    pub bias: bool,
    pub activation: Activation,
    pub residual: bool,
}

/// The inputs of one run. A plan reads only those that it has.
#[derive(Clone, Copy)]
pub struct Operands<'a, A, B, O> {
    pub a: TensorView<'a, A, 2>,
    pub b: TensorView<'a, B, 3>,
    pub bias: TensorView<'a, O>,
    pub residual: TensorView<'a, O, 2>,
    pub scales: Option<Scales<'a, O>>,
    pub sizes: Option<TensorView<'a, u32>>,
}

#[derive(Clone, Copy)]
pub enum Scales<'a, O> {
    Groups(TensorView<'a, O, 2>),
    Blocks([TensorView<'a, f32, 2>; 2]),
}

/// What a plan says of dense tensors of so many batches or groups, and rows.
pub trait Described: Send {
    fn config(&self, size: [usize; 2]) -> Result<Config>;
    fn candidates(&self, size: [usize; 2]) -> Result<Vec<Config>>;
    fn problem_name(&self, size: [usize; 2]) -> Result<String>;
    fn kernels(&self, size: [usize; 2]) -> Result<Vec<ir::Kernel>>;
}

pub trait Planned<A, B, O>: Described {
    fn run(&self, stream: &Stream, operands: Operands<A, B, O>, out: TensorViewMut<O, 2>) -> Result<()>;
}

pub type Boxed<A, B, O> = Result<Box<dyn Planned<A, B, O>>>;

/// A plan, and how to give it its operands.
struct Bound<P, A, B, O>(P, Run<P, A, B, O>);

type Run<P, A, B, O> = for<'a> fn(&P, &Stream, Operands<'a, A, B, O>, TensorViewMut<'a, O, 2>) -> Result<()>;

macro_rules! described {
    ($($plan:ident),*) => {$(
        impl<T: Factor, I: Input<O>, O: Element, F: Format<T>> Described for Bound<$plan<T, I, O, F>, T, F::B, O> {
            fn config(&self, [batches, m]: [usize; 2]) -> Result<Config> {
                self.0.config(batches, m)
            }

            fn candidates(&self, [batches, m]: [usize; 2]) -> Result<Vec<Config>> {
                self.0.candidates(batches, m)
            }

            fn problem_name(&self, [batches, m]: [usize; 2]) -> Result<String> {
                self.0.problem_name(batches, m)
            }

            fn kernels(&self, [batches, m]: [usize; 2]) -> Result<Vec<ir::Kernel>> {
                self.0.kernels(batches, m)
            }
        }
    )*};
}

described!(Plan, GroupedPlan);

impl<P, A, B, O> Planned<A, B, O> for Bound<P, A, B, O>
where
    Self: Described,
{
    fn run(&self, stream: &Stream, operands: Operands<A, B, O>, out: TensorViewMut<O, 2>) -> Result<()> {
        self.1(&self.0, stream, operands, out)
    }
}

fn bound<T: Factor, I: Input<O>, O: Element, F: Format<T>>(
    gemm: Gemm<T, I, O, F>,
    device: &Device,
    run: Run<Plan<T, I, O, F>, T, F::B, O>,
) -> Boxed<T, F::B, O> {
    Ok(Box::new(Bound(gemm.build(device)?, run)))
}

pub fn plain<T: Factor>(gemm: Gemm<T>, device: &Device) -> Boxed<T, T, T::Product> {
    bound(gemm, device, |plan, stream, it, out| plan.run(stream, it.a, it.b, (), out))
}

pub fn fused<T: Factor<Sum: Float>>(gemm: Gemm<T>, ending: Ending, device: &Device) -> Boxed<T, T, T::Product> {
    let finish =
        move |acc: Tile<T::Sum>, bias: Option<PerColumn<T::Product>>, residual: Option<PerElement<T::Product>>| {
            let value = ending.activation.apply(bias.into_iter().fold(acc, |acc, bias| acc + bias.load().cast()));
            residual.into_iter().fold(value, |value, residual| value + residual.load().cast()).cast::<T::Product>()
        };
    match (ending.bias, ending.residual) {
        (false, false) => plain(gemm.epilogue(move |acc| finish(acc, None, None)), device),
        (true, false) => {
            let gemm = gemm.epilogue(move |acc, bias| finish(acc, Some(bias), None));
            bound(gemm, device, |plan, stream, it, out| plan.run(stream, it.a, it.b, it.bias, out))
        }
        (false, true) => {
            let gemm = gemm.epilogue(move |acc, residual| finish(acc, None, Some(residual)));
            bound(gemm, device, |plan, stream, it, out| plan.run(stream, it.a, it.b, it.residual, out))
        }
        (true, true) => {
            let gemm = gemm.epilogue(move |acc, bias, residual| finish(acc, Some(bias), Some(residual)));
            bound(gemm, device, |plan, stream, it, out| plan.run(stream, it.a, it.b, (it.bias, it.residual), out))
        }
    }
}

pub fn swiglu<T: Half>(gemm: Gemm<T>, device: &Device) -> Boxed<T, T, T> {
    plain(gemm.epilogue(epilogue::gated(Activation::Silu)), device)
}

fn missing() -> Error {
    Error::invalid("gemm", "an operand is missing")
}

pub fn quantized<T: Half, Q: Quantum>(gemm: Gemm<T, (), T, Quantized<Q>>, device: &Device) -> Boxed<T, Q, T> {
    bound(gemm, device, |plan, stream, it, out| match it.scales {
        Some(Scales::Groups(scales)) => plan.run(stream, it.a, (it.b, scales), (), out),
        _ => Err(missing()),
    })
}

pub fn block_scaled(gemm: Gemm<e4m3, (), bf16, BlockScaled>, device: &Device) -> Boxed<e4m3, e4m3, bf16> {
    bound(gemm, device, |plan, stream, it, out| match it.scales {
        Some(Scales::Blocks([of_a, of_b])) => plan.run(stream, it.a, (it.b, of_a, of_b), (), out),
        _ => Err(missing()),
    })
}

pub fn grouped<T: Half>(gemm: Gemm<T>, device: &Device) -> Boxed<T, T, T> {
    let run: Run<GroupedPlan<T>, T, T, T> =
        |plan, stream, it, out| plan.run(stream, it.a, it.b, it.sizes.ok_or_else(missing)?, (), out);
    Ok(Box::new(Bound(gemm.build_grouped(device)?, run)))
}
