//! What `/v1/embeddings` does, with the library alone. `benches/serve.py` compares the server with it.
//!
//! It takes a BERT model's file, its `tokenizer.json` and a JSON list of sentences. For each line of standard input, which has a
//! number of callers and of sentences, it embeds that many, and prints the seconds that each one's run took as a JSON list.

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use ringmail::{Batching, Engine, Graph, Net, Tensor};
use tokenizers::Tokenizer;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const INPUTS: [&str; 3] = ["input_ids", "attention_mask", "token_type_ids"];
const OUTPUT: &str = "last_hidden_state";

/// Gives how long the run took, without the work before and after it.
async fn embed(net: &Net, tokenizer: &Tokenizer, sentence: &str) -> Result<Duration> {
    let tokens = tokenizer.encode_fast(sentence, true)?;
    let mut run = net.run();
    for (name, row) in INPUTS.into_iter().zip([tokens.get_ids(), tokens.get_attention_mask(), tokens.get_type_ids()]) {
        run = run.input(name, Tensor::new([1, row.len()], row.iter().copied().map(i64::from).collect())?);
    }
    let start = Instant::now();
    let outputs = run.await?;
    let (time, hidden) = (start.elapsed(), outputs.tensor(OUTPUT)?);
    let mut sum = vec![0.0f32; hidden.shape()[2]];
    for token in hidden.as_slice::<f32>()?.chunks(sum.len()) {
        sum.iter_mut().zip(token).for_each(|(sum, value)| *sum += value);
    }
    let length = sum.iter().map(|value| value * value).sum::<f32>().sqrt();
    std::hint::black_box(sum.iter().map(|value| value / length).collect::<Vec<_>>());
    Ok(time)
}

fn main() -> Result<()> {
    let [model, tokenizer, sentences] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        return Err("usage: in_process MODEL.onnx tokenizer.json SENTENCES.json".into());
    };
    let sentences: Vec<String> = serde_json::from_slice(&std::fs::read(sentences)?)?;
    let mut tokenizer = Tokenizer::from_file(tokenizer)?;
    tokenizer.with_padding(None).with_truncation(None)?;

    // These are the server's own defaults.
    let batching = INPUTS
        .iter()
        .fold(Batching::new(32, Duration::ZERO).max_elements(512), |batching, name| batching.pad(*name, 1));
    let (engine, cores) = (Engine::builder().build()?, std::thread::available_parallelism()?.get());
    let net =
        engine.load(Graph::open(model)?).batching(batching.trim(OUTPUT, 1, INPUTS[0], 1)).max_runs(cores).wait()?;

    for line in std::io::stdin().lines() {
        let line = line?;
        let (callers, count) = line.split_once(' ').ok_or("expected a number of callers and one of sentences")?;
        let (callers, count, next): (usize, usize, _) = (callers.parse()?, count.parse()?, Cell::new(0));
        let times = vec![Cell::new(0.0); count];
        let call = async || -> Result<()> {
            while let Some(time) = times.get(next.get()) {
                let sentence = &sentences[next.replace(next.get() + 1) % sentences.len()];
                time.set(embed(&net, &tokenizer, sentence).await?.as_secs_f64());
            }
            Ok(())
        };
        engine.block_on(try_join_all((0..callers).map(|_| call())))?;
        println!("{}", serde_json::to_string(&times)?);
    }
    Ok(())
}
