//! The public API, on the simulator with its checks on, and on a GPU where there is one.

mod array;
mod attention;
mod attention_cache;
mod attention_case;
mod conv;
mod elementwise;
mod gemm;
mod images;
mod matrix;
mod norm;
mod pool;
mod reduce;
mod softmax;

fn main() -> std::process::ExitCode {
    let mut suite = warploom_testing::Suite::default();
    [gemm::add, elementwise::add, reduce::add, softmax::add, norm::add].iter().for_each(|add| add(&mut suite));
    conv::add(&mut suite);
    pool::add(&mut suite);
    [attention::add, attention_cache::add].iter().for_each(|add| add(&mut suite));
    suite.run()
}
