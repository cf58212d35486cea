//! GPT-2's way, which always takes the likeliest token.

use std::io;

use anyhow::{Result, ensure};
use warploom::Device;
use warploom_models::generation::Generator;
use warploom_models::gpt2::Gpt2;

use crate::{Arguments, Screen};

pub fn generate(arguments: &Arguments) -> Result<()> {
    ensure!(
        arguments.sampler.temperature == 0.0 && arguments.source.ranks == 1,
        "GPT-2 takes no --temperature and no --ranks"
    );
    let files = &arguments.source.model;
    let tokenizer = arguments.source.tokenizer()?;
    let mut ids = tokenizer.encode(&arguments.prompt)?;
    let end = tokenizer.encode("<|endoftext|>")?;

    let device = Device::best()?;
    eprintln!("Running on {device}");
    let stream = device.stream()?;
    let model = Gpt2::new(&device, files.config()?, &files.weights()?)?;
    let generator = Generator::new(&device, model)?;
    let mut generation = generator.start(&stream, &[ids.clone()], arguments.tokens)?;

    let mut screen = Screen {
        text: tokenizer.stream(&ids),
        out: Box::new(io::stdout()),
    };
    let mut logits = Vec::new();
    screen.show(&arguments.prompt)?;
    while let Some(token) = generation.next().transpose()?.filter(|token| *token != end) {
        screen.push(token[0])?;
        ids.extend(token);
        if arguments.save.is_some() {
            logits.extend(stream.download(generation.logits())?);
        }
    }
    screen.show("\n")?;
    arguments.save(&ids, &logits)
}
