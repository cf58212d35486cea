//! From Q·Kᵀ to S: the scale, the user's closures and the mask. For the backward pass, on from S to
//! P and dS.

use std::f32::consts::LOG2_E;

use warploom_runtime::lang::{Distribution, Element, Tile, Val, branch, device, sync_warp};

use super::mask::{ScoreOrigin, SequenceMask};
use super::params::Params;
use super::sequences::Sequence;
use crate::attention::{Position, Score};
use crate::block::softmax::times;

/// The magnitude past which an LSE's rounding would show in P.
const LARGE_LSE: f32 = 1024.0;

/// The scores of a thread whose `visible` closures may overlap, under a block-sparse mask.
const FILTERED_AT_ONCE: usize = 8;

/// Turns one sequence's products Q·Kᵀ into scores.
pub(super) struct ScoreTransform<'a> {
    params: &'a Params<'a>,
    pub(super) mask: SequenceMask,
    /// The softmax scale, times that of the cache's keys.
    scale: Val<f32>,
    /// It again, if it is left to the softmax.
    fused_scale: Option<f32>,
    masks_padded_rows: bool,
    /// The change whose result the derivatives are by, if they are not by the scaled products.
    by: Option<usize>,
}

/// A tile of S.
#[derive(Clone)]
pub(super) struct Scores {
    /// S, but for the `fused_scale`.
    pub(super) values: Tile<f32>,
    /// The positive factor that is left to the FMA before `exp2`, or 1.
    fused_scale: f32,
    /// The derivative of each score by its scaled product, which only closures make other than 1.
    derivatives: Tile<f32>,
    /// Whether the tile may have keys that no query sees, and that may therefore hold anything.
    may_have_unseen_keys: bool,
}

/// For the backward pass: the LSEs of a tile's rows, which are loaded only for the few tiles in
/// which one is [large](is_large).
#[derive(Clone, Copy)]
pub(super) struct LargeLse<'a> {
    pub(super) is_present: Val<bool>,
    pub(super) load: &'a dyn Fn() -> Tile<f32>,
}

/// Whether an LSE must be subtracted from its row's scores [in a step of its
/// own](Scores::minus_large_lse).
pub(super) fn is_large(lse: Val<f32>) -> Val<bool> {
    lse.abs().gt(LARGE_LSE) & lse.ne(f32::NEG_INFINITY)
}

impl<'a> ScoreTransform<'a> {
    pub(super) fn new(
        params: &'a Params<'a>,
        sequence: Sequence,
        key_scale: Option<Val<f32>>,
    ) -> Self {
        let layer = params.layer;
        let scale = key_scale.map_or(layer.scale.into(), |key_scale| key_scale * layer.scale);
        Self {
            params,
            mask: SequenceMask::new(layer, sequence),
            scale,
            fused_scale: layer.fused_scale(key_scale.is_some()),
            masks_padded_rows: false,
            by: None,
        }
    }

    /// With derivatives by the bias.
    pub(super) fn by_bias(self) -> Self {
        Self {
            by: self.params.layer.bias,
            ..self
        }
    }

    /// The score of one product that the layer's mask does not hide, at a head, a query and a key, or
    /// −∞ unless it `is_present`.
    #[device]
    pub(super) fn one(&self, product: Val<f32>, at: [Val<u32>; 3], is_present: Val<bool>) -> Score {
        let Params {
            layer, closures, ..
        } = self.params;
        let at = self.mask.position(at);
        let hidden = Val::from(f32::NEG_INFINITY);
        let [value, slope] = if layer.changes + layer.filters == 0 {
            [
                is_present.select(times(product, self.scale), hidden),
                1.0.into(),
            ]
        } else if is_present {
            let score = self.changed(product, &at);
            [
                closures.is_visible(&at).select(score.value, hidden),
                score.slope,
            ]
        } else {
            [hidden, 0.0.into()]
        };
        Score { value, slope }
    }

    fn changed(&self, product: Val<f32>, at: &Position) -> Score {
        let scaled = Score {
            value: times(product, self.scale),
            slope: 1.0.into(),
        };
        self.params.closures.change(scaled, at, self.by)
    }

    /// The scores with −∞ where the `visible` closures say so.
    fn filtered(&self, scores: &Tile<f32>, origin: &ScoreOrigin) -> Tile<f32> {
        if self.params.layer.filters == 0 {
            return scores.clone();
        }
        let filter = |(index, (&score, at)): (usize, (&Val<f32>, [Val<u32>; 3]))| {
            // The closures' loads must not all be hoisted, for want of registers.
            if index % FILTERED_AT_ONCE == 0 && self.params.flags.has_block_mask {
                sync_warp();
            }
            let is_visible = self.params.closures.is_visible(&self.mask.position(at));
            is_visible.select(score, f32::NEG_INFINITY)
        };
        branch(origin.is_partial, |is_partial| {
            if !is_partial {
                return scores.clone();
            }
            let values = scores
                .values()
                .iter()
                .zip(origin.thread_coordinates())
                .enumerate();
            Tile::from_values(scores.distribution(), values.map(filter).collect())
        })
    }

    /// Whether to hide all keys from the rows past the last query. That is needed only where rows
    /// are summed or voted on.
    pub(super) fn masking_padded_rows(self, masks_padded_rows: bool) -> Self {
        Self {
            masks_padded_rows,
            ..self
        }
    }

    /// The scores of some products. The backward pass gives `large_lse`, which is then subtracted
    /// from its rows.
    pub(super) fn apply(
        &self,
        products: &Tile<f32>,
        origin: &ScoreOrigin,
        large_lse: Option<LargeLse>,
    ) -> Scores {
        let scores = self.unmasked(products, origin);
        // Few tiles need either step. With a branch for each, all tiles would be copied from
        // register to register.
        let needs_mask = self.mask.crosses(origin, self.masks_padded_rows);
        let needs_filter = origin.is_partial & (self.params.layer.filters > 0);
        let is_rare =
            needs_mask | needs_filter | large_lse.map_or(false.into(), |lse| lse.is_present);
        let values = branch(is_rare, |is_rare| {
            if !is_rare {
                return scores.values.clone();
            }
            let values = self.filtered(&scores.values, origin);
            let values = self.mask.apply(&values, origin, self.masks_padded_rows);
            match large_lse {
                Some(lse) => Scores {
                    values,
                    ..scores.clone()
                }
                .minus_large_lse(lse),
                None => values,
            }
        });
        Scores { values, ..scores }
    }

    fn unmasked(&self, products: &Tile<f32>, origin: &ScoreOrigin) -> Scores {
        let layer = self.params.layer;
        let distribution = products.distribution();
        let may_have_unseen_keys =
            layer.may_hide_keys(self.params.flags) || layer.skips_first_keys();
        if let Some(fused_scale) = self.fused_scale {
            let derivatives = Tile::filled(distribution, 1.0);
            return Scores {
                values: products.clone(),
                fused_scale,
                derivatives,
                may_have_unseen_keys,
            };
        }

        let change = |(&product, at): (&Val<f32>, [Val<u32>; 3])| {
            let score = self.changed(product, &self.mask.position(at));
            (score.value, score.slope)
        };
        let places = origin.thread_coordinates();
        let (values, derivatives) = products.values().iter().zip(places).map(change).unzip();
        Scores {
            values: Tile::from_values(distribution, values),
            fused_scale: 1.0,
            derivatives: Tile::from_values(distribution, derivatives),
            may_have_unseen_keys,
        }
    }
}

impl Scores {
    /// Its values, less the LSE in each row where that is large. The difference of the two as
    /// `f32`s is exact, while the FMA of [`Self::probabilities`] would leave the rounding of `LSE ·
    /// log₂e` in the exponent.
    fn minus_large_lse(&self, lse: LargeLse) -> Tile<f32> {
        let scale = self.fused_scale;
        let subtract = |value: Val<f32>, lse: Val<f32>| {
            is_large(lse).select(
                times(times(value, scale.into()) - lse, scale.recip().into()),
                value,
            )
        };
        branch(lse.is_present, |is_present| {
            if is_present {
                self.values.zip(&(lse.load)(), subtract)
            } else {
                self.values.clone()
            }
        })
    }

    /// P = exp(S − LSE), from each row's `LSE · log₂e`.
    pub(super) fn probabilities(&self, lse_log2: &Tile<f32>) -> Tile<f32> {
        self.values.zip(lse_log2, |value, lse_log2| {
            value
                .mul_add(self.fused_scale * LOG2_E, -lse_log2)
                .fast_exp2()
        })
    }

    /// dS = P ∘ (dP − D), times the closures' derivatives. `dp` still lacks the `dropout_scale`.
    pub(super) fn gradients(
        &self,
        p: &Tile<f32>,
        dp: &Tile<f32>,
        dropout_scale: f32,
        delta: &Tile<f32>,
    ) -> Tile<f32> {
        let ds = dp.zip(delta, |dp, delta| dp.mul_add(dropout_scale, -delta)) * p;
        let ds = ds.zip(&self.derivatives, times);
        // Where a score is hidden, its closure may have any derivative, and its key any value.
        let has_derivatives = self
            .derivatives
            .values()
            .iter()
            .any(|derivative| derivative.constant().is_none());
        if self.may_have_unseen_keys || has_derivatives {
            p.zip(&ds, |p, ds| p.eq(0.0).select(0.0, ds))
        } else {
            ds
        }
    }

    /// A tile of K or V with up to 32 rows, with zeros for the keys that none of this warp's
    /// queries sees.
    pub(super) fn zero_unseen_keys<T: Element>(&self, kv: &Tile<T>) -> Tile<T> {
        self.seen_keys(kv.distribution())
            .zip(kv, |is_seen, value| is_seen.select(value, Val::default()))
    }

    /// For each element of such a tile, whether its key is seen.
    fn seen_keys(&self, kv: &Distribution) -> Tile<bool> {
        let bits = Tile::from_fn(self.values.distribution(), |[_, key]| {
            Val::from(1u32) << key
        });
        let bits = self.values.zip(&bits, |score, bit| {
            score.eq(f32::NEG_INFINITY).select(0, bit)
        });
        let seen = bits
            .values()
            .iter()
            .fold(Val::from(0), |seen, &bit| seen | bit)
            .warp_reduce(|a, b| a | b);
        Tile::from_fn(kv, |[key, _]| (seen >> key & 1).ne(0))
    }
}
