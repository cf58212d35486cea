//! Between text and tokens.

use std::path::Path;

use anyhow::{Context, Error, Result, anyhow};
use tokenizers::{DecodeOptions, EncodeOptions, Override};

/// A model's tokenizer.
pub struct Tokenizer(Kind);

enum Kind {
    Json(Box<tokenizers::Tokenizer>),
    Gguf(Box<shimmytok::Tokenizer>),
}

impl Tokenizer {
    /// That of a `tokenizer.json`.
    pub fn json(path: &Path) -> Result<Self> {
        let tokenizer = tokenizers::from_file(path)
            .map_err(|error| anyhow!("cannot read {}: {error}", path.display()))?;
        Ok(Self(Kind::Json(tokenizer.into())))
    }

    /// A GGUF file's own.
    pub fn gguf(path: &Path) -> Result<Self> {
        let tokenizer = shimmytok::Tokenizer::from_gguf_file(path).with_context(|| {
            let path = path.display();
            format!("cannot read the tokenizer of {path}: give the model's tokenizer.json")
        })?;
        Ok(Self(Kind::Gguf(tokenizer.into())))
    }

    /// The ids of a text, with any that the model starts or ends one with, neither padded nor cut
    /// short. The name of a special token stands for it.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        match &self.0 {
            Kind::Json(tokenizer) => {
                let mut options = EncodeOptions::default();
                (options.padding, options.truncation) = (Override::Off, Override::Off);
                let encodings = tokenizer.encode(text, &options).wait();
                Ok(encodings.map_err(Error::from_boxed)?[0].ids().to_vec())
            }
            Kind::Gguf(tokenizer) => {
                let options = shimmytok::EncodeOptions::with_parse_special(true, true);
                Ok(tokenizer.encode_with_options(text, &options)?)
            }
        }
    }

    /// The text of some ids, without the special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        match &self.0 {
            Kind::Json(tokenizer) => {
                (tokenizer.decode(ids, &DecodeOptions::default())).map_err(Error::from_boxed)
            }
            Kind::Gguf(tokenizer) => Ok(tokenizer.decode(ids, true)?),
        }
    }

    /// Decodes what follows a prompt, as it comes.
    pub fn stream(&self, prompt: &[u32]) -> TextStream<'_> {
        TextStream {
            tokenizer: self,
            ids: prompt.to_vec(),
            shown: prompt.len(),
        }
    }
}

/// Turns tokens into text, one at a time.
pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// The latest that were shown, on which a leading space depends, and those that are held back.
    ids: Vec<u32>,
    shown: usize,
}

impl TextStream<'_> {
    /// The text that a token adds. One that ends within a character waits for the next.
    pub fn push(&mut self, id: u32) -> Result<String> {
        self.ids.push(id);
        let before = self.tokenizer.decode(&self.ids[..self.shown])?;
        let after = self.tokenizer.decode(&self.ids)?;
        if after.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.ids.drain(..self.shown);
        self.shown = self.ids.len();
        match after.strip_prefix(&before) {
            Some(added) => Ok(added.into()),
            // The decoder has tidied a space that is shown already.
            None => self.tokenizer.decode(&self.ids),
        }
    }
}
