//! Conjugate gradients around any product `q = A·p`. No scalar ever leaves the device.
//!
//! A vector is stored as rows of four values, and each thread has one row. A dot product is left as
//! a sum for each block, which every block of a later kernel adds up. That needs no atomics and no
//! kernel of its own, and gives the same bits each time.

use warploom::Graph;
use warploom::prelude::*;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Of the residual's norm, relative to that of the right-hand side.
pub const TOLERANCE: f64 = 1e-5;
const MAX_ITERATIONS: u32 = 10_000;
const THREADS: u32 = 1024;
const WIDTH: usize = 4;

/// Each block's part of `r·r` and of `p·q`, and `r·r` as the iteration began.
#[derive(Parameter)]
struct Sums {
    rr: InOut<f64>,
    pq: InOut<f64>,
    old_rr: InOut<f64>,
}

/// `[x, r, p, q]`.
type Vectors<T> = [InOut<T, 2>; 4];

/// Sets a grid with a block for each partial sum, and gives the start of this thread's row.
fn own_row(sums: &Sums) -> [Val<u32>; 2] {
    set_block([THREADS]);
    set_grid([sums.rr.len()]);
    [block_index() * THREADS + thread_index(), 0.into()]
}

/// Demands whole, aligned rows. Past the last one, loads give zeros and stores are dropped.
fn padded<T: Float, A: Access>(vector: View<T, 2, A>) -> View<T, 2, A> {
    let rows = vector.with_extent(1, WIDTH as u32).with_dense_strides();
    rows.with_aligned_rows(16)
        .transform(|rows| rows.pad(0, 0, THREADS))
}

#[device]
fn store_partial_dot<T: Float>(a: Vector<T, WIDTH>, b: Vector<T, WIDTH>, partials: &InOut<f64>) {
    let sum = Block::whole().commutative().reduce(a.dot(b), |a, b| a + b);
    if thread_index() == 0 {
        partials[block_index()] = sum.cast::<f64>();
    }
}

#[device]
fn total(partials: &InOut<f64>) -> Val<f64> {
    let own = Var::new(0.0);
    for index in (thread_index()..partials.len()).step_by(THREADS) {
        own += partials[index];
    }
    Block::whole().commutative().reduce(own.get(), |a, b| a + b)
}

/// From `x = 0`, for which the residual and the first direction are `b`.
#[kernel]
fn start<T: Float>(b: In<T, 2>, vectors: Vectors<T>, sums: Sums, counters: [InOut<u32>; 2]) {
    let row = own_row(&sums);
    let [x, r, p, _] = vectors.map(padded);
    let [iterations, goes_on] = counters;
    let b = padded(b).load_vector(row);
    x.store_vector::<WIDTH>(row, Vector::splat(T::nearest(0.0)));
    r.store_vector(row, b);
    p.store_vector(row, b);
    store_partial_dot(b, b, &sums.rr);
    if row[0] == 0 {
        iterations[0] = 0;
        goes_on[0] = 1;
    }
}

/// Takes `p·q`, and keeps `r·r`, whose partial sums the next kernel overwrites.
#[kernel]
fn curvature<T: Float>(vectors: Vectors<T>, sums: Sums) {
    let row = own_row(&sums);
    let [_, _, p, q] = vectors.map(padded);
    store_partial_dot(p.load_vector(row), q.load_vector(row), &sums.pq);
    if block_index() == 0 {
        let rr = total(&sums.rr);
        if thread_index() == 0 {
            sums.old_rr[0] = rr;
        }
    }
}

/// `r -= alpha · q`, and the new `r·r`.
#[kernel]
fn residual<T: Float>(vectors: Vectors<T>, sums: Sums) {
    let row = own_row(&sums);
    let [_, r, _, q] = vectors.map(padded);
    let [old_r, q] = [&r, &q].map(|vector| vector.load_vector(row));
    let alpha = (sums.old_rr[0] / total(&sums.pq)).cast::<T>();
    let new_r = q.mul_add(-alpha, old_r);
    r.store_vector(row, new_r);
    store_partial_dot(new_r, new_r, &sums.rr);
}

/// `x += alpha · p` and `p = r + beta · p`, and whether `r·r` is still above `goal`.
#[kernel]
fn direction<T: Float>(goal: Val<f64>, vectors: Vectors<T>, sums: Sums, counters: [InOut<u32>; 2]) {
    let row = own_row(&sums);
    let [x, r, p, _] = vectors.map(padded);
    let [iterations, goes_on] = counters;
    let [old_x, r, old_p] = [&x, &r, &p].map(|vector| vector.load_vector::<WIDTH>(row));
    let rr = total(&sums.rr);
    let alpha = (sums.old_rr[0] / total(&sums.pq)).cast::<T>();
    let beta = (rr / sums.old_rr[0]).cast::<T>();
    x.store_vector(row, old_p.mul_add(alpha, old_x));
    p.store_vector(row, old_p.mul_add(beta, r));
    if row[0] == 0 {
        let done = iterations[0] + 1;
        iterations[0] = done;
        goes_on[0] = (rr > goal && done < MAX_ITERATIONS).cast::<u32>();
    }
}

/// A kernel that also has the count of iterations, and whether to go on.
type Counting<First, T> = Kernel<(First, Vectors<T>, Sums, [InOut<u32>; 2])>;

pub struct Solver<T: Float, F> {
    stream: Stream,
    start: Counting<In<T, 2>, T>,
    middle: [Kernel<(Vectors<T>, Sums)>; 2],
    direction: Counting<Val<f64>, T>,
    multiply: F,
    /// The `r·r` at which it stops.
    goal: f64,
    b: Tensor<T, 2>,
    vectors: [Tensor<T, 2>; 4],
    sums: [Tensor<f64>; 3],
    iterations: Tensor<u32>,
}

impl<T: Float, F: Fn(&Tensor<T, 2>, &mut Tensor<T, 2>) -> Result<()>> Solver<T, F> {
    /// `multiply(p, q)` queues `q = A·p` on `stream`. The length of `b` is a multiple of four.
    pub fn new(device: &Device, stream: &Stream, b: &[f64], multiply: F) -> Result<Self> {
        let shape = [b.len() / WIDTH, WIDTH];
        let blocks = shape[0].div_ceil(THREADS as usize);
        let vector = || stream.zeros(shape);
        let sums = |len| stream.zeros([len]);
        Ok(Self {
            stream: stream.clone(),
            start: start::compile(device)?,
            middle: [curvature::compile(device)?, residual::compile(device)?],
            direction: direction::compile(device)?,
            multiply,
            goal: b.iter().map(|b| (b * TOLERANCE).powi(2)).sum(),
            b: stream.upload(&Vec::from_iter(b.iter().copied().map(T::nearest)), shape)?,
            vectors: [vector()?, vector()?, vector()?, vector()?],
            sums: [sums(blocks)?, sums(blocks)?, sums(1)?],
            iterations: stream.zeros([1])?,
        })
    }

    pub fn start(&mut self, mut goes_on: TensorViewMut<u32>) -> Result<()> {
        let [rr, pq, old_rr] = &mut self.sums;
        Ok(self.start.launch(
            &self.stream,
            &self.b,
            self.vectors.each_mut(),
            SumsArgs { rr, pq, old_rr },
            [self.iterations.view_mut(), goes_on.view_mut()],
        )?)
    }

    pub fn iterate(&mut self, mut goes_on: TensorViewMut<u32>) -> Result<()> {
        let [_, _, p, q] = &mut self.vectors;
        (self.multiply)(p, q)?;
        for kernel in &self.middle {
            let [rr, pq, old_rr] = &mut self.sums;
            let sums = SumsArgs { rr, pq, old_rr };
            kernel.launch(&self.stream, self.vectors.each_mut(), sums)?;
        }
        let [rr, pq, old_rr] = &mut self.sums;
        Ok(self.direction.launch(
            &self.stream,
            self.goal,
            self.vectors.each_mut(),
            SumsArgs { rr, pq, old_rr },
            [self.iterations.view_mut(), goes_on.view_mut()],
        )?)
    }

    /// A whole solve, which loops on the device.
    pub fn graph(&mut self) -> Result<Graph> {
        let stream = self.stream.clone();
        let mut goes_on = stream.zeros([1])?;
        stream.capture(|| {
            self.start(goes_on.view_mut())?;
            stream.repeat_while(&mut goes_on, |goes_on| self.iterate(goes_on))
        })
    }

    /// `x`, and the iterations that it took.
    pub fn solution(&self) -> Result<(Vec<f64>, u32)> {
        let x = self.stream.download(&self.vectors[0])?;
        let iterations = self.stream.download(&self.iterations)?[0];
        Ok((x.into_iter().map(T::widen).collect(), iterations))
    }
}
