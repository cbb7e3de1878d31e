//! Embeds documents, and ranks them against a query.
//!
//! usage: fastembed-check EMBEDDER FOLDER RERANKER FOLDER QUERY DOCUMENT...
//! Each model is an ONNX file, which is followed by the folder of its tokenizer.

use std::error::Error;
use std::fs;
use std::path::Path;

use fastembed::{
    Pooling, TextEmbedding, TextRerank, TokenizerFiles, UserDefinedEmbeddingModel, UserDefinedRerankingModel,
};

fn tokenizer(folder: &str) -> std::io::Result<TokenizerFiles> {
    let read = |name| fs::read(Path::new(folder).join(name));
    Ok(TokenizerFiles {
        tokenizer_file: read("tokenizer.json")?,
        config_file: read("config.json")?,
        special_tokens_map_file: read("special_tokens_map.json")?,
        tokenizer_config_file: read("tokenizer_config.json")?,
    })
}

fn main() -> Result<(), Box<dyn Error>> {
    ort::set_api(ringmail_ort::api());

    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [embedder, embedder_folder, reranker, reranker_folder, query, documents @ ..] = &arguments[..] else {
        return Err("expected two models and a text".into());
    };
    let model = UserDefinedEmbeddingModel::new(fs::read(embedder)?, tokenizer(embedder_folder)?);
    let mut embedder = TextEmbedding::try_new_from_user_defined(model.with_pooling(Pooling::Mean), Default::default())?;
    let embeddings = embedder.embed(documents, None)?;

    let model = UserDefinedRerankingModel::new(Path::new(reranker).to_owned(), tokenizer(reranker_folder)?);
    let mut reranker = TextRerank::try_new_from_user_defined(model, Default::default())?;
    let ranked = reranker.rerank(query, documents.iter().collect::<Vec<_>>(), false, None)?;
    let ranked: Vec<_> = ranked.iter().map(|result| (result.index, result.score)).collect();
    println!("{}", serde_json::json!({ "embeddings": embeddings, "ranked": ranked, "runtime": ort::info() }));
    Ok(())
}
