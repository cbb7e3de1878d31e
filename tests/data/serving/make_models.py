"""Writes the small models that the server's tests use, beside the encoder, the decoder and the detector."""

from pathlib import Path

import onnx.parser

TOKENS = "int64[rows, tokens] input_ids, int64[rows, tokens] attention_mask, int64[rows, tokens] token_type_ids"
WORDS = "float[11] words = {0.5, 0.25, -1, 2, 0.75, -0.5, 1.5, -0.25, 1.75, -2, -1.5}"

MODELS = {
    # A classifier of images.
    "image": """
    image (float[batch, 3, 8, 8] pixels) => (float[batch, 4] scores)
    <float[4, 3, 1, 1] w = {1, 0, -1, 0.5, 2, 0, -1, 0.25, 1, 0, -2, 0.5}>
    {
        mixed = Conv(pixels, w)
        kept = Relu(mixed)
        pooled = GlobalAveragePool(kept)
        scores = Flatten(pooled)
    }""",
    # Gives back what it is given. Its inputs need not have equally many rows.
    "echo": """
    echo (string[a] text, float[b] floats, float16[c] halves, bool[d] flags, int8[e] bytes, uint64[f] counts)
        => (string[a] text_out, float[b] floats_out, float16[c] halves_out, bool[d] flags_out, int8[e] bytes_out,
            uint64[f] counts_out)
    {
        text_out = Identity(text)
        floats_out = Identity(floats)
        halves_out = Identity(halves)
        flags_out = Identity(flags)
        bytes_out = Identity(bytes)
        counts_out = Identity(counts)
    }""",
    # A reranker for the encoder's tokenizer. Its score is the sum of the words' values, those of the second text twice.
    "ranker": f"""
    ranker ({TOKENS}) => (float[rows, 1] logits) <{WORDS}, int64[1] one = {{1}}>
    {{
        values = Gather(words, input_ids)
        whole = Add(attention_mask, token_type_ids)
        weights = Cast<to = 1>(whole)
        terms = Mul(values, weights)
        logits = ReduceSum(terms, one)
    }}""",
    # It takes the mean of its tokens without the mask, so padding would change its answer.
    "unmasked": f"""
    unmasked ({TOKENS}) => (float[rows, 1] sentence_embedding) <{WORDS}>
    {{
        values = Gather(words, input_ids)
        sentence_embedding = ReduceMean<axes = [1]>(values)
    }}""",
}

for name, text in MODELS.items():
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    onnx.save(model, Path(__file__).with_name(f"{name}.onnx"))
