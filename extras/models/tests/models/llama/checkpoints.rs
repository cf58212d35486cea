use std::fs::File;
use std::path::Path;

use anyhow::Result;
use gguf_rs_lib::format::{GGUFTensorType, MetadataValue};
use safetensors::Dtype;
use serde_json::json;
use warploom_models::checkpoint::Checkpoint;
use warploom_models::llama::{Llama, Options};

use super::folder::{self, Folder, Method};
use super::gguf::Gguf;
use super::tiny::{self, ARCHITECTURES};
use super::{assert_refused, load, logits};
use crate::assert_close;

fn load_folder(folder: &Folder) -> Result<Llama> {
    load(&folder::open(&folder.write()?)?, Options::default())
}

fn load_gguf(gguf: &Gguf) -> Result<Llama> {
    load(&Checkpoint::gguf(gguf.write()?.path())?, Options::default())
}

fn check(model: Llama, architecture: &str) -> Result<()> {
    println!("{architecture}");
    assert_close(
        logits(&model, &tiny::text())?,
        &tiny::expected(architecture),
    );
    Ok(())
}

#[test]
fn each_architecture_gives_the_logits_of_transformers() -> Result<()> {
    (ARCHITECTURES.iter())
        .try_for_each(|it| check(load_folder(&Folder::new(it, Method::Bf16))?, it))
}

#[test]
fn so_does_each_from_a_gguf_file() -> Result<()> {
    (ARCHITECTURES.iter()).try_for_each(|it| check(load_gguf(&Gguf::new(it))?, it))
}

#[test]
fn so_does_each_quantised_format() -> Result<()> {
    for (architecture, method) in [
        ("qwen3_moe", Method::Gptq),
        ("llama", Method::ActOrder),
        ("qwen2", Method::Awq),
        ("llama", Method::CompressedTensors),
        ("qwen3", Method::Fp8PerTensor),
        ("qwen3", Method::Fp8Blocks),
    ] {
        println!("{method:?}");
        check(
            load_folder(&Folder::new(architecture, method))?,
            architecture,
        )?;
    }
    Ok(())
}

#[test]
fn a_configuration_that_we_lack_is_named() {
    let mut folder = Folder::new("llama", Method::Bf16);
    for (key, value, cause) in [
        (
            "model_type",
            json!("gemma2"),
            "its architecture is `gemma2`",
        ),
        ("hidden_act", json!("gelu"), "its activation is `gelu`"),
        ("use_sliding_window", json!(true), "`use_sliding_window`"),
        ("rope_scaling", json!({"type": "longrope"}), "`longrope`"),
        ("rope_scaling", json!({"mscale": 2}), "RoPE's `mscale`"),
        (
            "partial_rotary_factor",
            json!(0.5),
            "`partial_rotary_factor`",
        ),
        (
            "rope_scaling",
            json!({"type": "linear", "factor": 0}),
            "above 0",
        ),
        ("num_key_value_heads", json!(3), "cannot share 3 heads"),
        ("num_attention_heads", json!(0), "number of heads is 0"),
        (
            "num_hidden_layers",
            json!(3),
            "no `model.layers.2.input_layernorm.weight`",
        ),
        (
            "vocab_size",
            json!(81),
            "has shape [80, 64], and the model needs [81, 64]",
        ),
    ] {
        folder.config = tiny::config("llama");
        folder.config[key] = value;
        assert_refused(load_folder(&folder), cause);
    }
    let text = |text: &str| MetadataValue::String(text.into());
    for (key, value, cause) in [
        (
            "general.architecture",
            text("phi3"),
            "its architecture is `phi3`",
        ),
        (
            "llama.rope.freq_base",
            text("high"),
            "`llama.rope.freq_base`",
        ),
        ("llama.rope.freq_base", MetadataValue::F32(0.0), "above 0"),
        (
            "llama.attention.sliding_window",
            MetadataValue::U32(4),
            "sliding_window",
        ),
    ] {
        let mut gguf = Gguf::new("llama");
        gguf.metadata.insert(key.into(), value);
        assert_refused(load_gguf(&gguf), cause);
    }
}

#[test]
fn a_tensor_that_we_lack_is_named() {
    let mut folder = Folder::new("llama", Method::Bf16);
    let name = "model.layers.1.self_attn.o_proj.bias";
    (folder.tensors).push((name.into(), Dtype::BF16, vec![64], vec![1; 128]));
    assert_refused(load_folder(&folder), &format!("the weights have `{name}`"));

    let mut folder = Folder::new("llama", Method::Awq);
    (folder.tensors).retain(|(name, ..)| !name.ends_with("0.self_attn.k_proj.qzeros"));
    assert_refused(
        load_folder(&folder),
        "no `model.layers.0.self_attn.k_proj.qzeros`",
    );

    let mut gguf = Gguf::new("llama");
    let tensor = (GGUFTensorType::I8, vec![80, 64], vec![0; 80 * 64]);
    gguf.tensors.insert("token_embd.weight".into(), tensor);
    assert_refused(load_gguf(&gguf), "`token_embd.weight` is of type I8");
}

#[test]
fn a_truncated_file_is_named() -> Result<()> {
    let cut = |path: &Path, len| File::options().write(true).open(path)?.set_len(len);
    let folder = Folder::new("llama", Method::Bf16).write()?;
    let file = Gguf::new("llama").write()?;
    for len in [30_000, 500, 6] {
        cut(&folder.path().join("model-1.safetensors"), len)?;
        assert_refused(
            folder::open(&folder),
            "model-1.safetensors: it is truncated",
        );
        cut(file.path(), len)?;
        assert_refused(Checkpoint::gguf(file.path()), "is truncated");
    }
    Ok(())
}
