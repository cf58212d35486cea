//! The kernels of sorting, top-k, sampling, selecting and scattering, at a size for each of their methods.

use warploom::ops::elementwise::Scatter;
use warploom::ops::sample::{Sample, Sampling};
use warploom::ops::scatter_add::ScatterAdd;
use warploom::ops::select::Select;
use warploom::ops::sort::{Sort, TopK};
use warploom::ops::{DryRun, InPlace, Real};
use warploom::prelude::{Device, Element, Tensor, bf16};

use super::Named;
use crate::Result;

pub fn kernels(device: &Device) -> Result<Named> {
    Ok([
        of_type::<bf16>(device)?,
        of_type::<f32>(device)?,
        of_type::<f64>(device)?,
    ]
    .concat())
}

fn placeholder<T: Element>(shape: [usize; 2]) -> warploom::Result<Tensor<T, 2>> {
    Tensor::placeholder(shape)
}

fn of_type<T: Real>(device: &Device) -> Result<Named> {
    let stream = &device.stream()?;
    let mut kernels = Vec::new();
    for (shape, k) in [
        ([4096, 32], 16),
        ([4096, 1024], 50),
        ([4096, 8192], 8),
        ([1, 128_256], 2048),
        ([64, 128_256], 50),
    ] {
        let x = placeholder::<T>(shape)?;
        let few = [shape[0], k];
        let seed = Tensor::<u64>::placeholder([1])?;
        let dry_run = DryRun::of(stream, || {
            Sort::descending(device).run_with_places(
                stream,
                &x,
                1,
                &mut placeholder(shape)?,
                &mut placeholder::<i64>(shape)?,
            )?;
            TopK::<T, i64>::greatest(device).run(
                stream,
                &x,
                1,
                &mut placeholder(few)?,
                &mut placeholder(few)?,
            )?;
            Select::<u8>::new(device).values_and_places(
                stream,
                &x,
                &placeholder(shape)?,
                (
                    &mut Tensor::placeholder([k])?,
                    &mut Tensor::<i64>::placeholder([k])?,
                ),
                &mut Tensor::placeholder([1])?,
            )?;
            for indices in [shape, [shape[0], 1]] {
                ScatterAdd::<T, i64>::new(device).run(
                    stream,
                    InPlace,
                    &x,
                    0,
                    &placeholder(indices)?,
                    &mut placeholder(shape)?,
                )?;
            }
            Scatter::<T, i64>::new(device).run(
                stream,
                &x,
                1,
                &placeholder(shape)?,
                &mut placeholder(shape)?,
            )?;
            Sample::<T, u32>::new(device).run(
                stream,
                &x,
                Sampling::new(&seed),
                &mut Tensor::placeholder([shape[0]])?,
            )
        })?;
        let name = format!("{} of {shape:?}", T::TYPE);
        kernels.extend(
            dry_run
                .kernels
                .into_iter()
                .map(|kernel| (name.clone(), kernel)),
        );
    }
    Ok(kernels)
}
