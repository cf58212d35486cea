//! Llama and Qwen, dense or quantised, and GPT-2, BERT and ResNet in `bf16`, on Warploom's public operators.
//!
//! Each model uploads its weights and builds its plans once. Its forward pass only puts work on a
//! stream, so it can be captured in a graph.

pub mod bert;
pub mod checkpoint;
#[cfg(feature = "pretrained")]
mod files;
pub mod generation;
pub mod gpt2;
#[cfg(feature = "hub")]
mod hub;
pub mod llama;
pub mod processes;
pub mod resnet;
pub mod serving;
#[cfg(feature = "pretrained")]
pub mod text;
pub mod transformer;
mod weights;

#[cfg(feature = "pretrained")]
pub use files::{Files, Source, save};
pub use weights::Weights;
