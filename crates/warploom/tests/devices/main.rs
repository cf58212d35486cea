//! The public API, on the simulator with its checks on, and on a GPU where there is one.

mod array;
mod attention;
mod attention_cache;
mod attention_case;
mod attention_edges;
mod attention_plans;
mod attention_rotary;
mod attention_serving;
mod attention_sparse;
mod attention_types;
mod block;
mod chains;
mod conv;
mod elementwise;
mod extremes;
mod gemm;
mod gemm_fusion;
mod gemm_groups;
mod gemm_shapes;
mod gemm_types;
mod images;
mod linear_cross_entropy;
mod matrix;
mod moe;
mod moe_case;
mod norm;
mod operator;
mod pool;
mod quantized;
mod quantized_formats;
mod reduce;
mod resize;
mod sample;
mod scatter_add;
mod select;
mod softmax;
mod sort;
mod split_lines;
mod tuning;

fn main() -> std::process::ExitCode {
    let folder = tempfile::tempdir().expect("there should be room for a folder");
    // SAFETY: there is no other thread yet.
    unsafe { std::env::set_var("WARPLOOM_TUNING_FILE", folder.path().join("tuning.json")) };
    let mut suite = warploom_testing::Suite::default();
    [
        gemm::add,
        elementwise::add,
        reduce::add,
        softmax::add,
        norm::add,
        split_lines::add,
    ]
    .iter()
    .for_each(|add| add(&mut suite));
    block::add(&mut suite);
    chains::add(&mut suite);
    linear_cross_entropy::add(&mut suite);
    conv::add(&mut suite);
    pool::add(&mut suite);
    quantized::add(&mut suite);
    moe::add(&mut suite);
    resize::add(&mut suite);
    sample::add(&mut suite);
    sort::add(&mut suite);
    select::add(&mut suite);
    scatter_add::add(&mut suite);
    operator::add(&mut suite);
    [
        attention::add,
        attention_cache::add,
        attention_edges::add,
        attention_plans::add,
        attention_rotary::add,
        attention_serving::add,
        attention_sparse::add,
        attention_types::add,
        extremes::add,
    ]
    .iter()
    .for_each(|add| add(&mut suite));
    [
        gemm_shapes::add,
        gemm_types::add,
        gemm_fusion::add,
        gemm_groups::add,
        tuning::add,
    ]
    .iter()
    .for_each(|add| add(&mut suite));
    suite.run()
}
