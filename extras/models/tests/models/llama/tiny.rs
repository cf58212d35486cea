//! Tiny models whose weights every format holds exactly: codes of 4 bits, times a power of two for
//! each 32. `expected.py` gives Transformers the same.

use serde_json::Value;

pub const ARCHITECTURES: [&str; 4] = ["llama", "qwen2", "qwen3", "qwen3_moe"];
pub const VOCABULARY: usize = 80;
pub const GROUP: usize = 32;
pub const HEAD: usize = 32;
const WIDTH: usize = 64;

/// It is longer than a page.
pub fn text() -> Vec<u32> {
    (0..20).map(|i| (7 * i * i + 3) % 80).collect()
}

/// Its `config.json`.
pub fn config(architecture: &str) -> Value {
    let configs: Value = serde_json::from_str(include_str!("configs.json")).unwrap();
    let mut config = configs["common"].clone();
    for (key, value) in configs[architecture].as_object().unwrap() {
        config[key] = value.clone();
    }
    config["model_type"] = architecture.into();
    config
}

/// Transformers' logits for the text.
pub fn expected(architecture: &str) -> Vec<f64> {
    let file = safetensors::SafeTensors::deserialize(include_bytes!("expected.safetensors"));
    let logits = file.unwrap().tensor(architecture).unwrap().data();
    let logits = bytemuck::pod_collect_to_vec::<_, f32>(logits);
    logits.into_iter().map(f64::from).collect()
}

/// The top four bits of FNV-1a.
fn hashed(name: &str, index: usize) -> u8 {
    let step = |state: u32, byte| (state ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    (format!("{index} {name}").bytes().fold(0x811c_9dc5, step) >> 28) as u8
}

#[derive(Clone)]
pub struct Parameter {
    /// Transformers'.
    pub name: String,
    pub shape: Vec<usize>,
    /// Each stands for itself less 8.
    pub codes: Vec<u8>,
    /// Those of a matrix's groups.
    pub scales: Vec<f32>,
}

impl Parameter {
    fn new(name: String, shape: &[usize]) -> Self {
        let len = shape.iter().product();
        let of_scales = format!("scale {name}");
        let scale = |group| f32::from(1 + hashed(&of_scales, group) % 2) / 64.0;
        Self {
            codes: (0..len).map(|index| hashed(&name, index)).collect(),
            scales: (0..len / GROUP).map(scale).collect(),
            shape: shape.into(),
            name,
        }
    }

    pub fn values(&self) -> Vec<f32> {
        let value = |(index, &code): (usize, &u8)| match (f32::from(code) - 8.0, self.shape.len()) {
            (code, 2..) => code * self.scales[index / GROUP],
            (code, _) if self.name.ends_with("bias") => code / 16.0,
            (code, _) => 1.0 + code / 32.0,
        };
        self.codes.iter().enumerate().map(value).collect()
    }

    /// Whether published models quantise it.
    pub fn is_projection(&self) -> bool {
        self.name.ends_with("_proj.weight")
    }
}

pub fn parameters(architecture: &str) -> Vec<Parameter> {
    let mut all = Vec::new();
    let mut add = |name: String, shape: &[usize]| all.push(Parameter::new(name, shape));
    add("model.embed_tokens.weight".into(), &[VOCABULARY, WIDTH]);
    add("model.norm.weight".into(), &[WIDTH]);
    if architecture != "llama" {
        add("lm_head.weight".into(), &[VOCABULARY, WIDTH]);
    }
    for layer in 0..2 {
        let mut add =
            |name: &str, shape: &[usize]| add(format!("model.layers.{layer}.{name}"), shape);
        add("input_layernorm.weight", &[WIDTH]);
        add("post_attention_layernorm.weight", &[WIDTH]);
        add("self_attn.o_proj.weight", &[WIDTH, 4 * HEAD]);
        for (of, heads) in [("q", 4), ("k", 2), ("v", 2)] {
            add(
                &format!("self_attn.{of}_proj.weight"),
                &[heads * HEAD, WIDTH],
            );
            if architecture == "qwen2" {
                add(&format!("self_attn.{of}_proj.bias"), &[heads * HEAD]);
            }
            if architecture.starts_with("qwen3") && of != "v" {
                add(&format!("self_attn.{of}_norm.weight"), &[HEAD]);
            }
        }
        let mut mlps = vec![("mlp".to_owned(), 128)];
        if architecture == "qwen3_moe" && layer > 0 {
            add("mlp.gate.weight", &[4, WIDTH]);
            mlps = Vec::from_iter((0..4).map(|expert| (format!("mlp.experts.{expert}"), 64)));
        }
        for (mlp, hidden) in mlps {
            add(&format!("{mlp}.gate_proj.weight"), &[hidden, WIDTH]);
            add(&format!("{mlp}.up_proj.weight"), &[hidden, WIDTH]);
            add(&format!("{mlp}.down_proj.weight"), &[WIDTH, hidden]);
        }
    }
    all
}
