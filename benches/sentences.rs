//! An encoder under many callers whose sentences differ in length. `sentences.py` runs it beside ONNX Runtime.
//!
//! It takes the model, an archive with a row of token ids for each sentence, and the archive to write the answers to.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use ringmail::{Batching, Engine, Graph, Net, Result, Tensor, npy};

const CALLERS: usize = 32;
const INPUTS: [&str; 3] = ["input_ids", "attention_mask", "token_type_ids"];
const OUTPUT: &str = "last_hidden_state";

async fn encode<'a>(net: &Net, (name, ids): &'a (String, Tensor)) -> Result<(&'a str, Tensor)> {
    let [mask, types] = [1i64, 0].map(|value| Tensor::new(ids.shape(), vec![value; ids.len()]));
    let run = net.run().input(INPUTS[0], ids.clone()).input(INPUTS[1], mask?).input(INPUTS[2], types?);
    Ok((name, run.await?.take(OUTPUT)?))
}

fn main() -> Result<()> {
    let args: Vec<_> = std::env::args().skip(1).filter(|arg| arg != "--bench").collect();
    let [model, sentences, answers, tokens] = &args[..] else {
        println!("benches/sentences.py runs this");
        return Ok(());
    };
    let engine = Engine::builder().workers(2).build()?;
    let mut load = engine.load(Graph::open(model)?).outputs([OUTPUT]);
    // A budget of no tokens stands for no batching.
    if let Ok(tokens @ 1..) = tokens.parse() {
        let batching = Batching::new(CALLERS, Duration::from_millis(2)).max_elements(tokens);
        let batching = INPUTS.iter().fold(batching, |batching, input| batching.pad(*input, 1));
        load = load.batching(batching.trim(OUTPUT, 1, INPUTS[0], 1));
    }
    let (net, sentences) = (load.wait()?, npy::read_archive(sentences)?);
    let encode_all = |sentences| {
        let answers = stream::iter(sentences).map(|sentence| encode(&net, sentence)).buffer_unordered(CALLERS);
        engine.block_on(answers.try_collect::<Vec<_>>())
    };
    encode_all(&sentences[..CALLERS.min(sentences.len())])?;
    let start = Instant::now();
    let encoded = encode_all(&sentences)?;
    println!(r#"{{"median_us": {}}}"#, start.elapsed().as_micros());
    npy::write_archive(answers, encoded.iter().map(|(name, hidden)| (*name, hidden)))
}
