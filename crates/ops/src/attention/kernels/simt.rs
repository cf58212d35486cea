//! Both passes without tensor cores, for many sequences that are too short to fill an MMA's tile.
//!
//! A few [lanes](super::head_lanes) have one head of one token, and take the tokens of the other
//! side one at a time. No key that a query does not see is multiplied, so nothing needs repair.

use warploom_runtime::lang::{
    AnyView, In, Out, Parameter, Val, Var, block_index, device, kernel, lane_index, overlap_launch,
    set_block, set_grid,
};

use super::dropout::Dropout;
use super::head_lanes::{AllHeads, HeadAt, HeadLanes, THREADS, dot, widened};
use super::params::{Params, with_any_heads};
use super::scores::{ScoreTransform, is_large};
use super::sequences::{Sequence, Sequences, Side};
use crate::attention::Score;
use crate::attention::batch::BatchFlags;
use crate::attention::problem::AnyAttention;
use crate::block::softmax::{max_finite, saturate, zero_if_masked};

/// A lane's columns of a head.
type Columns = Vec<Val<f32>>;

/// Work on a key, given its index, its place, its columns and its score.
type ForKey<'a> = dyn Fn(Val<u32>, &HeadAt, &Columns, Score) + 'a;

/// The head of a token that some lanes have, in its sequence.
struct Own<'a> {
    params: &'a Params<'a>,
    sequences: &'a Sequences<'a>,
    /// Of the queries and keys, and of the values.
    lanes: [HeadLanes; 2],
    head: HeadAt,
    sequence: Sequence,
    /// Counted within the sequence.
    token: Val<u32>,
}

fn lanes_of(params: &Params) -> [HeadLanes; 2] {
    let sizes = params.layer.head_dims;
    let is_aligned = params.flags.aligned_inputs && sizes.iter().all(|size| size.is_multiple_of(8));
    let widest = HeadLanes::new(sizes[0].max(sizes[1]), is_aligned);
    sizes.map(|size| widest.resized(size))
}

/// Runs `body` for so many steps, and on while other lanes of the warp have more. It is told which
/// those are.
#[device]
fn in_step(count: Val<u32>, body: &dyn Fn(Val<u32>, Val<bool>)) {
    for step in 0..count.warp_reduce(Val::max) {
        body(step, step < count);
    }
}

/// Sums of weighted heads.
struct Sums(Vec<Var<f32>>);

impl Sums {
    fn zeros(lanes: HeadLanes) -> Self {
        Self((0..lanes.per_lane()).map(|_| Var::new(0.0)).collect())
    }

    fn add(&self, weight: Val<f32>, head: &[Val<f32>]) {
        for (sum, value) in self.0.iter().zip(head) {
            sum.set(value.mul_add(weight, sum.get()));
        }
    }

    fn scale(&self, factor: Val<f32>) {
        self.0.iter().for_each(|sum| sum.set(sum.get() * factor));
    }

    fn times(&self, factor: Val<f32>) -> impl Iterator<Item = Val<f32>> {
        self.0.iter().map(move |sum| sum.get() * factor)
    }
}

impl<'a> Own<'a> {
    fn new(params: &'a Params<'a>, sequences: &'a Sequences<'a>, side: Side, head: HeadAt) -> Self {
        let [batch, token, _] = head.at;
        let sequence =
            sequences.get(sequences.of_token(side, batch.min(sequences.count() - 1), token));
        let token = token - sequence.tokens(side).start;
        let is_present = head.is_present & token.lt(sequence.tokens(side).len);
        Self {
            params,
            sequences,
            lanes: lanes_of(params),
            head: HeadAt { is_present, ..head },
            sequence,
            token,
        }
    }

    fn transform(&self, kv_head: Val<u32>) -> ScoreTransform<'a> {
        ScoreTransform::new(self.params, self.sequence, self.params.key_scale(kv_head))
    }

    /// One of the sequence's queries.
    fn query(&self, [head, query]: [Val<u32>; 2], is_present: Val<bool>) -> HeadAt {
        let queries = self.sequence.queries;
        HeadAt {
            at: [queries.batch, queries.start + query, head],
            is_present,
        }
    }

    /// Runs `body` for each key that a query may see. Past a lane's last key the score is hidden.
    fn for_each_key(&self, query: &HeadAt, q: &Columns, body: &ForKey) {
        let [_, token, head] = query.at;
        let index = token - self.sequence.queries.start;
        let kv_head = head / self.params.layer.group();
        let transform = self.transform(kv_head);
        let keys = transform.mask.kv_tiles([index; 2], 1, 1);
        in_step(
            query.is_present.select(keys.count, 0),
            &|step, is_present| {
                let key = keys.first_token(step);
                let slot = HeadAt {
                    at: [kv_head; 3],
                    is_present,
                }
                .in_cache(self.sequences, self.sequence, key);
                let k = load(&slot, &self.params.k, self.lanes[0]);
                let score =
                    transform.one(dot(self.lanes[0], q, &k), [head, index, key], is_present);
                body(key, &slot, &k, score);
            },
        );
    }

    /// A key or a value, or zeros if a closure hides it.
    fn if_seen(&self, head: Columns, score: Score) -> Columns {
        let is_hidden = score.value.eq(f32::NEG_INFINITY) & self.params.layer.closures_may_hide;
        head.into_iter()
            .map(|value| is_hidden.select(0.0, value))
            .collect()
    }
}

fn load(head: &HeadAt, tensor: &AnyView, lanes: HeadLanes) -> Columns {
    widened(&head.load(tensor, &lanes.columns()))
}

/// A row's max, and its sum of `exp(S − row max)`.
struct RowStats([Var<f32>; 2]);

impl RowStats {
    /// With a head's sink alone.
    fn new(params: &Params, head: Val<u32>) -> Self {
        let [max, sum] = match params.flags.has_sinks {
            true => [params.sinks.load(head), 1.0.into()],
            false => [f32::NEG_INFINITY, 0.0].map(Val::from),
        };
        Self([max, sum].map(Var::new))
    }

    /// Takes in a score, and gives the share of the sum that the earlier ones now have, and its own.
    fn take_in(&self, score: Val<f32>) -> [Val<f32>; 2] {
        let [max, sum] = &self.0;
        let new_max = max.get().max(score);
        let [correction, p] =
            [max.get(), score].map(|value| (value - zero_if_masked(new_max)).fast_exp());
        let earlier = sum.get() * correction;
        max.set(new_max);
        sum.set(earlier + p);
        let inverse = sum.get().eq(0.0).select(0.0, sum.get().fast_recip());
        [earlier * inverse, p * inverse]
    }

    /// The two terms of the LSE.
    fn lse(&self) -> [Val<f32>; 2] {
        [self.0[0].get(), self.0[1].get().fast_ln()]
    }
}

/// It takes `out` and `lse`, and then the [`Params`].
#[kernel]
pub(super) fn attention_forward_simt(
    #[constant] attention: &AnyAttention,
    #[constant] flags: BatchFlags,
) {
    let layer = &attention.layer;
    let out = AnyView::declare("out", layer.element, 4, true);
    let out = with_any_heads(out, layer.heads, layer.head_dims[1], flags.aligned_outputs);
    let lse = Out::<f32, 3>::declare("lse");
    let params = &Params::declare(attention, flags);
    let sequences = params.sequences();
    let [key_lanes, value_lanes] = lanes_of(params);
    let heads = AllHeads::of(&out, value_lanes);
    set_block([THREADS]);
    set_grid([heads.blocks()]);

    // SAFETY: no thread has touched global memory yet.
    unsafe { overlap_launch() };
    let own = Own::new(
        params,
        &sequences,
        Side::Queries,
        heads.of_block(block_index())[0],
    );
    let [batch, token, head] = own.head.at;
    let dropout = Dropout::new(params, own.sequence);
    let stats = RowStats::new(params, head);
    // It stays normalised, and so cannot overflow.
    let o = Sums::zeros(value_lanes);
    let q = load(&own.head, &params.q, key_lanes);
    own.for_each_key(&own.head, &q, &|key, slot, _, score| {
        let v = own.if_seen(load(slot, &params.v, value_lanes), score);
        let [earlier, p] = stats.take_in(score.value);
        o.scale(earlier);
        o.add(dropout.one(p, [head, own.token, key]), &v);
    });

    let factor = params.value_scale(head / layer.group()) * layer.dropout_scale();
    let finite = o
        .times(factor)
        .map(|value| saturate(value, max_finite(layer.element).into()));
    own.head.store(&out, &value_lanes.columns(), finite);
    if flags.has_lse && own.head.is_present && lane_index() % value_lanes.lanes == 0 {
        let [max, log_sum] = stats.lse();
        lse[[batch, head, token]] = max + log_sum;
    }
}

/// What the backward pass knows of a query.
struct Query {
    q: Columns,
    d_o: Columns,
    /// D.
    delta: Val<f32>,
    /// Two terms, which are subtracted from a score one after the other.
    lse: [Val<f32>; 2],
}

/// The tensors that the forward pass has left.
struct Saved {
    out: AnyView,
    d_out: AnyView,
    lse: In<f32, 3>,
}

impl Saved {
    #[device]
    fn query(&self, own: &Own, at: &HeadAt) -> Query {
        let [key_lanes, value_lanes] = own.lanes;
        let [batch, token, head] = at.at;
        let q = load(at, &own.params.q, key_lanes);
        let d_o = load(at, &self.d_out, value_lanes);
        let delta = dot(value_lanes, &d_o, &load(at, &self.out, value_lanes));
        let given = self.lse.load_where([batch, head, token], at.is_present);
        let lse = [zero_if_masked(given), 0.0.into()].map(Var::new);
        // A large LSE has too few bits, so it is worked out again, unless it covers other keys too.
        if is_large(given).warp_any() {
            let stats = RowStats::new(own.params, head);
            own.for_each_key(at, &q, &|_, _, _, score| _ = stats.take_in(score.value));
            let [max, log_sum] = stats.lse();
            if is_large(given) && (max - given) + log_sum > given.abs() * (-8.0 * f32::EPSILON) {
                lse[0].set(max);
                lse[1].set(log_sum);
            }
        }
        Query {
            q,
            d_o,
            delta,
            lse: lse.map(|term| term.get()),
        }
    }
}

impl Query {
    /// P after dropout, and dS, for one key.
    fn gradients(&self, own: &Own, at: [Val<u32>; 3], score: Score, v: &Columns) -> [Val<f32>; 2] {
        let dropout = Dropout::new(own.params, own.sequence);
        let kept = dropout.one(own.params.layer.dropout_scale().into(), at);
        let p = ((score.value - self.lse[0]) - self.lse[1]).fast_exp();
        let ds = p * dot(own.lanes[1], &self.d_o, v).mul_add(kept, -self.delta) * score.slope;
        [p * kept, p.eq(0.0).select(0.0, ds)]
    }
}

/// It takes `out`, `d_out`, `lse`, `dq`, `dk` and `dv`, and then the [`Params`]. The first blocks give
/// dQ, and the others dK and dV.
#[kernel]
pub(super) fn attention_backward_simt(
    #[constant] attention: &AnyAttention,
    #[constant] flags: BatchFlags,
) {
    let layer = &attention.layer;
    let [head_dim, head_dim_v] = layer.head_dims;
    let declare = |name, heads, size, is_written| {
        let is_aligned = if is_written {
            flags.aligned_outputs
        } else {
            flags.aligned_inputs
        };
        with_any_heads(
            AnyView::declare(name, layer.element, 4, is_written),
            heads,
            size,
            is_aligned,
        )
    };
    let saved = Saved {
        out: declare("out", layer.heads, head_dim_v, false),
        d_out: declare("d_out", layer.heads, head_dim_v, false),
        lse: In::declare("lse"),
    };
    let dq = declare("dq", layer.heads, head_dim, true);
    let dk = declare("dk", layer.kv_heads, head_dim, true);
    let dv = declare("dv", layer.kv_heads, head_dim_v, true);
    let params = &Params::declare(attention, flags);
    // By the shape of dK, since K lacks the keys that no query sees, and those have gradients too.
    let sequences = Sequences::new(&params.tables, flags, dq.shape(), dk.shape());
    let [key_lanes, value_lanes] = lanes_of(params);
    let [q_heads, kv_heads] = [&dq, &dk].map(|tensor| AllHeads::of(tensor, key_lanes));
    set_block([THREADS]);
    set_grid([q_heads.blocks() + kv_heads.blocks()]);

    // SAFETY: no thread has touched global memory yet.
    unsafe { overlap_launch() };
    if block_index() < q_heads.blocks() {
        let own = Own::new(
            params,
            &sequences,
            Side::Queries,
            q_heads.of_block(block_index())[0],
        );
        let query = saved.query(&own, &own.head);
        let sums = Sums::zeros(key_lanes);
        own.for_each_key(&own.head, &query.q, &|key, slot, k, score| {
            let v = load(slot, &params.v, value_lanes);
            let [_, ds] = query.gradients(&own, [own.head.at[2], own.token, key], score, &v);
            sums.add(ds, &own.if_seen(k.clone(), score));
        });
        own.head
            .store(&dq, &key_lanes.columns(), sums.times(layer.scale.into()));
        return;
    }

    let slot = kv_heads.of_block(block_index() - q_heads.blocks())[0];
    let own = Own::new(params, &sequences, Side::Keys, slot);
    let [.., kv_head] = slot.at;
    let transform = own.transform(kv_head);
    let queries = transform.mask.q_tiles([own.token; 2], 1);
    let rows = own.head.is_present.select(queries.count * layer.group(), 0);
    let seen = HeadAt {
        is_present: rows != 0,
        ..slot
    };
    let k = load(&seen, &params.k, key_lanes);
    let v = load(&seen, &params.v, value_lanes);
    let [dk_sums, dv_sums] = own.lanes.map(Sums::zeros);
    in_step(rows, &|row, is_present| {
        let head = kv_head * layer.group() + row % layer.group();
        let index = queries.first_token(row / layer.group());
        let query = saved.query(&own, &own.query([head, index], is_present));
        let at = [head, index, own.token];
        let score = transform.one(dot(key_lanes, &query.q, &k), at, is_present);
        let [p, ds] = query.gradients(&own, at, score, &v);
        dk_sums.add(ds, &query.q);
        dv_sums.add(p, &query.d_o);
    });
    // A cache's unused slots get gradients of zero.
    let written = if flags.has_key_lengths {
        slot
    } else {
        own.head
    };
    written.store(&dk, &key_lanes.columns(), dk_sums.times(layer.scale.into()));
    written.store(&dv, &value_lanes.columns(), dv_sums.times(1.0.into()));
}
