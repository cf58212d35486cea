//! Bytes that a kernel reads fields of.

use std::rc::Rc;

use warploom_runtime::lang::ir::Type;
use warploom_runtime::lang::{In, IntoVal, Val, bf16, e4m3, e5m2, f16, fail};

/// Reads the element that starts at a byte.
type Reader<'a> = Rc<dyn Fn(Val<u32>) -> Val<u32> + 'a>;

/// Some bytes, whose numbers are little-endian.
#[derive(Clone)]
pub struct Bytes<'a> {
    byte: Reader<'a>,
    /// If they start on an even address: what reads two at once.
    pair: Option<Reader<'a>>,
}

impl<'a> Bytes<'a> {
    /// Those of a view, from `start` on.
    pub(crate) fn of_view(view: In<u8>, start: Val<u32>) -> Self {
        Self {
            byte: Rc::new(move |at| view.load(start + at).cast()),
            pair: None,
        }
    }

    /// The same, which are also these `pairs` from an even `start` on.
    pub(crate) fn with_pairs(self, pairs: In<u16>, start: Val<u32>) -> Self {
        Self {
            pair: Some(Rc::new(move |at| pairs.load(start / 2 + at / 2).cast())),
            ..self
        }
    }

    /// Some that are in registers.
    pub(crate) fn of_values(values: Vec<Val<u8>>) -> Self {
        let pick = move |at: Val<u32>| {
            let bytes = (0u32..).zip(&values);
            bytes.fold(0.into(), |picked, (index, byte)| {
                at.eq(index).select(byte.cast::<u32>(), picked)
            })
        };
        Self {
            byte: Rc::new(pick),
            pair: None,
        }
    }

    /// Those from `start` on.
    #[must_use]
    pub fn after(&self, start: impl IntoVal<u32>) -> Self {
        let (byte, start) = (self.byte.clone(), start.into_val());
        Self {
            byte: Rc::new(move |at| byte(start + at)),
            pair: None,
        }
    }

    /// One of them.
    pub fn byte(&self, at: impl IntoVal<u32>) -> Val<u32> {
        (self.byte)(at.into_val())
    }

    /// One of the fields of 1, 2, 4 or 8 `bits` that lie from `start` on, the lowest first.
    pub fn field(&self, start: impl IntoVal<u32>, bits: u32, index: Val<u32>) -> Val<u32> {
        self.interleaved(start, bits, 1, index)
    }

    /// The same where each `span` bytes are filled together: their lowest bits are the first `span`
    /// fields, their next bits the next, and so on. GGUF's codes lie so.
    pub fn interleaved(
        &self,
        start: impl IntoVal<u32>,
        bits: u32,
        span: u32,
        index: Val<u32>,
    ) -> Val<u32> {
        if ![1, 2, 4, 8].contains(&bits) || span == 0 {
            fail(format!(
                "a field has 1, 2, 4 or 8 bits and a span, not {bits} and {span}"
            ));
            return 0.into();
        }
        let per_byte = 8 / bits;
        let byte = self.byte(start.into_val() + index / (span * per_byte) * span + index % span);
        byte >> (index / span % per_byte * bits) & ((1 << bits) - 1)
    }

    /// The float of 8, 16 or 32 bits that starts at a byte.
    pub fn float(&self, ty: Type, at: u32) -> Val<f32> {
        let pair = |at: u32| match &self.pair {
            Some(pair) if at.is_multiple_of(2) => pair(at.into()),
            _ => self.byte(at) | self.byte(at + 1) << 8,
        };
        match ty {
            Type::E4M3 => self.byte(at).cast::<u8>().bitcast::<e4m3>().cast(),
            Type::E5M2 => self.byte(at).cast::<u8>().bitcast::<e5m2>().cast(),
            Type::F16 => pair(at).cast::<u16>().bitcast::<f16>().cast(),
            Type::BF16 => pair(at).cast::<u16>().bitcast::<bf16>().cast(),
            Type::F32 => (pair(at) | pair(at + 2) << 16).bitcast(),
            _ => {
                fail(format!("a scale is a float of up to 32 bits, not {ty}"));
                0.0.into()
            }
        }
    }

    /// The `f16` that starts at a byte.
    pub fn f16(&self, at: u32) -> Val<f32> {
        self.float(Type::F16, at)
    }
}
