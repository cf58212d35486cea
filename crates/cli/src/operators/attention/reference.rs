//! What a benchmark of attention should give, for whole heads of some tokens.

use warploom::lang::Float;
use warploom::ops::attention::MASK_BLOCK;
use warploom::ops::attention::reference::{Given, Reference, Sum};

use super::{Attention, Cache, Pass, keeps_block};
use crate::bench::{Samples, Values};
use crate::parallel;
use crate::shape::unravel;

/// How many elements of each result are compared, at least.
const SAMPLES: usize = 4096;

/// The values of one head of one token.
fn row(
    values: &Values,
    [_, tokens, heads, size]: [usize; 4],
    [sequence, token, head]: [usize; 3],
) -> Vec<f64> {
    let first = ((sequence * tokens + token) * heads + head) * size;
    values.range(first..first + size)
}

/// Samples of results whose shapes differ only in the last axis, from their sums along that.
fn sampled<const N: usize>(
    shapes: [[usize; 4]; N],
    sums: &(dyn Fn([usize; 3]) -> [Sum; N] + Sync),
) -> [Samples; N] {
    let outer = &shapes[0][..3];
    let rows = Samples::choose(outer, SAMPLES.div_ceil(shapes[0][3]));
    let coordinates = |row| {
        unravel(outer, row)
            .try_into()
            .expect("there are three axes")
    };
    let rows = parallel::map(rows.len(), &|index| {
        (rows[index], sums(coordinates(rows[index])))
    });
    std::array::from_fn(|result| {
        Samples(
            rows.iter()
                .flat_map(|(row, sums)| (row * shapes[result][3]..).zip(sums[result].expected()))
                .collect(),
        )
    })
}

/// The gradients are those for the output and the log-sum-exp that the device has.
pub(super) fn expected<T: Float>(problem: &Attention, inputs: &[Values]) -> Vec<Samples> {
    let [
        [_, queries, heads, size],
        [_, keys, kv_heads, _],
        [.., value_size],
    ] = problem.shapes;
    let [q_shape, k_shape, v_shape, out_shape] = problem.stored_shapes();
    let Cache {
        pages, is_latent, ..
    } = problem.cache();
    let pages = pages.as_deref();
    let offsets = pages.and_then(|pages| pages.offsets.as_deref());
    let group = heads / kv_heads;
    let slot =
        |sequence, key| pages.map_or(sequence * keys + key, |pages| pages.slot(sequence, key));
    let first_query =
        |sequence: usize| offsets.map_or(sequence * queries, |offsets| offsets[sequence]);
    let with_head = |sequence: usize, head: usize, work: &mut dyn FnMut(Reference, &Given)| {
        let of_queries = |input: usize, shape| {
            move |query| {
                row(
                    &inputs[input],
                    shape,
                    [0, first_query(sequence) + query, head],
                )
            }
        };
        let of_keys = |input: usize, shape, size| {
            move |key| {
                let mut row = row(
                    &inputs[input],
                    shape,
                    [0, slot(sequence, key), head / group],
                );
                row.truncate(size);
                row
            }
        };
        let log_sum_exp = |query| inputs[5].at((sequence * heads + head) * queries + query);
        let q = of_queries(0, q_shape);
        let k = of_keys(1, k_shape, size);
        let v = if is_latent {
            of_keys(1, k_shape, value_size)
        } else {
            of_keys(2, v_shape, value_size)
        };
        let lengths = pages.map_or([queries, keys], |pages| pages.lengths[sequence]);
        let given = Given {
            out: &of_queries(3, out_shape),
            d_out: &of_queries(4, out_shape),
            log_sum_exp: &log_sum_exp,
        };
        let change = |score, at: [usize; 2]| match keeps_block(
            problem.sparsity,
            at.map(|at| at / MASK_BLOCK),
        ) {
            true => [score, 1.0],
            false => [f64::NEG_INFINITY, 1.0],
        };
        let plain = Reference::new([&q, &k, &v], lengths, [size, value_size], problem.mask);
        work(
            Reference {
                change: &change,
                ..plain
            },
            &given,
        );
    };

    let result_shape = if let Pass::Forward(_) = problem.pass {
        out_shape
    } else {
        q_shape
    };
    let [by_query] = sampled([result_shape], &|[batch, token, head]| {
        let sequence = offsets.map_or(batch, |offsets| {
            offsets.partition_point(|&first| first <= token) - 1
        });
        let query = batch * queries + token - first_query(sequence);
        let mut sum = Sum::new::<T>(size);
        with_head(sequence, head, &mut |reference, given| {
            sum = match problem.pass {
                Pass::Forward { .. } => reference.output::<T>(query).0,
                Pass::Backward { .. } => reference.query_gradient::<T>(given, query),
            }
        });
        [sum]
    });
    let Pass::Backward { .. } = problem.pass else {
        return vec![by_query];
    };
    let [dk, dv] = sampled([k_shape, v_shape], &|[sequence, key, kv_head]| {
        let mut sums = [size, value_size].map(Sum::new::<T>);
        for head in kv_head * group..(kv_head + 1) * group {
            with_head(sequence, head, &mut |reference, given| {
                reference.add_key_gradients(given, key, &mut sums)
            });
        }
        sums
    });
    vec![by_query, dk, dv]
}
