#!/usr/bin/env python3
"""Starts `ringmail serve` on loopback, and checks its answers to the clients of Triton, KServe and OpenAI as they come.

The references are ONNX Runtime's. Each client runs in a process of its own, as two of them define the same gRPC messages.
By default the models are the small ones in tests/data.
"""

import argparse
import asyncio
import importlib
import json
import os
import queue
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT / "tests/data"
KEY = "a-key-for-this-check"
AUTHORIZATION = {"authorization": f"Bearer {KEY}"}
SENTENCES = ["the cat sleeps in the sun", "bank rates", "a kitten"]
PROMPT = "hello"
Arrays = dict[str, npt.NDArray[Any]]
# The clients have no types, and need not be installed where this is only linted.
module: Callable[[str], Any] = importlib.import_module


@dataclass
class Models:
    encoder: Path
    image: Path
    vad: Path
    decoder: Path
    rng = np.random.default_rng(0)

    def tokens(self) -> Arrays:
        ids = self.rng.integers(2, 11, (2, 5))
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}

    def stateless(self) -> Iterator[tuple[str, Arrays, Arrays]]:
        """Each model's name, some inputs, and the outputs that they should give."""
        tokens, (pixels,) = self.tokens(), reference(self.image).get_inputs()
        yield "embed", tokens, run(self.encoder / "model.onnx", tokens)
        shape = [size if isinstance(size, int) else 2 for size in pixels.shape]
        images = {pixels.name: self.rng.standard_normal(shape).astype(np.float32)}
        yield "image", images, run(self.image, images)

    def sequence(self) -> Iterator[tuple[Arrays, Arrays, bool, bool]]:
        """The inputs and the outputs of each step, and whether it is the first and the last."""
        (declared,) = (port.shape for port in reference(self.vad).get_inputs() if port.name == "state")
        state = np.zeros((2, 1, declared[2]), np.float32)
        for step in range(4):
            inputs = {"input": self.rng.standard_normal((1, 576)).astype(np.float32), "sr": np.array(16000)}
            outputs = run(self.vad, inputs | {"state": state})
            state = outputs.pop("stateN")
            yield inputs, outputs, step == 0, step == 3


def reference(model: Path) -> Any:
    return module("onnxruntime").InferenceSession(model)


def run(model: Path, inputs: Arrays) -> Arrays:
    session = reference(model)
    return dict(zip((port.name for port in session.get_outputs()), session.run(None, inputs), strict=True))


def compare(read: Callable[[str], Any], expected: Arrays) -> None:
    for name, array in expected.items():
        np.testing.assert_allclose(read(name), array, rtol=1e-3, atol=1e-4, strict=True)


def refused(call: Callable[[], object], words: str) -> None:
    try:
        call()
    except Exception as error:  # noqa: BLE001
        assert words in str(error), error
    else:
        raise AssertionError(f"expected an error with {words!r}")


def greedy_text(binary: str, models: Models, *flags: str) -> str:
    command = [binary, "generate", str(models.decoder), "--prompt", PROMPT, "--new", "6", "--json", *flags]
    return str(json.loads(subprocess.check_output(command))["texts"][0])


def check_triton(protocol: str, address: str, models: Models, text: str) -> None:
    api, dtype_of = module(f"tritonclient.{protocol}"), module("tritonclient.utils").np_to_triton_dtype
    client = api.InferenceServerClient(address)
    client.register_plugin(lambda request: request.headers.update(AUTHORIZATION))
    as_json = {"as_json": True} if protocol == "grpc" else {}

    def tensors(arrays: Arrays, **form: bool) -> list[Any]:
        inputs = [api.InferInput(name, list(array.shape), dtype_of(array.dtype)) for name, array in arrays.items()]
        return [given.set_data_from_numpy(array, **form) for given, array in zip(inputs, arrays.values(), strict=True)]

    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("embed")
    assert not client.is_model_ready("absent")
    refused(api.InferenceServerClient(address).get_server_metadata, "API key")
    assert "statistics" in client.get_server_metadata(**as_json)["extensions"]
    assert client.get_model_metadata("embed", "1", **as_json)["inputs"][0]["datatype"] == "INT64"
    config = client.get_model_config("embed", **as_json)
    assert config.get("config", config)["input"][0]["data_type"] == "TYPE_INT64"

    squeezed = "compression_algorithm" if protocol == "grpc" else "request_compression_algorithm"
    for name, inputs, outputs in models.stateless():
        compare(client.infer(name, tensors(inputs)).as_numpy, outputs)
        compare(client.infer(name, tensors(inputs), **{squeezed: "gzip"}).as_numpy, outputs)
        if protocol == "http":
            plain = [api.InferRequestedOutput(output, binary_data=False) for output in outputs]
            compare(client.infer(name, tensors(inputs, binary_data=False), outputs=plain).as_numpy, outputs)
    ((output, scores),) = outputs.items()
    best = client.infer(name, tensors(inputs), outputs=[api.InferRequestedOutput(output, class_count=2)])
    assert [int(row[0].split(b":")[1]) for row in best.as_numpy(output)] == list(scores.argmax(1))
    refused(lambda: client.infer("image", tensors(models.tokens())), "no input")
    statistics = client.get_inference_statistics("image", **as_json)["model_stats"][0]
    assert int(statistics["inference_stats"]["success"]["count"]) >= 3

    for inputs, outputs, starts, ends in models.sequence():
        answer = client.infer("vad", tensors(inputs), sequence_id=7, sequence_start=starts, sequence_end=ends)
        compare(answer.as_numpy, outputs)
    refused(lambda: client.infer("vad", tensors(inputs), sequence_id=7), "sequence_start")
    if protocol == "grpc":
        answers, steps = queue.Queue[Any](), list(models.sequence())
        client.start_stream(lambda result, error: answers.put(error or result))
        for inputs, _, starts, ends in steps:
            client.async_stream_infer("vad", tensors(inputs), sequence_id="a", sequence_start=starts, sequence_end=ends)
        for _, outputs, _, _ in steps:
            compare(answers.get(timeout=60).as_numpy, outputs)
        client.stop_stream()

    prompt = tensors({"text_input": np.array([PROMPT], object)})
    answer = client.infer("chat", prompt, parameters={"max_tokens": 6})
    assert answer.as_numpy("text_output")[0].decode() == text

    client.unload_model("image")
    index = client.get_model_repository_index(**as_json)
    states = {model["name"]: model["state"] for model in (index["models"] if protocol == "grpc" else index)}
    assert (states["image"], states["embed"]) == ("UNAVAILABLE", "READY")
    client.load_model("image")
    assert client.is_model_ready("image")
    client.close()


async def check_kserve(address: str, models: Models, text: str) -> None:
    kserve, dtype_of = module("kserve"), module("kserve.utils.numpy_codec").from_np_dtype
    rest, grpc = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2")), kserve.InferenceGRPCClient(address)
    url = f"http://{address}"
    assert await rest.is_server_live(url) and await rest.is_server_ready(url) and await grpc.is_server_ready()
    assert await rest.is_model_ready(url, "embed", headers=AUTHORIZATION)

    async def infer(way: str, model: str, arrays: Arrays, **parameters: object) -> Callable[[str], Any]:
        inputs = [kserve.InferInput(name, list(array.shape), dtype_of(array.dtype)) for name, array in arrays.items()]
        for given, array in zip(inputs, arrays.values(), strict=True):
            given.set_data_from_numpy(array, binary_data=way.endswith("binary"))
        request = kserve.InferRequest(model, inputs, parameters=parameters)
        if way.startswith("grpc"):
            response = await grpc.infer(request, headers=list(AUTHORIZATION.items()))
        else:
            response = await rest.infer(url, request, model_name=model, headers=dict(AUTHORIZATION))
        return lambda name: response.get_output_by_name(name).as_numpy()

    for way in ("rest", "rest binary", "grpc", "grpc binary"):
        for name, inputs, outputs in models.stateless():
            compare(await infer(way, name, inputs), outputs)
        for inputs, outputs, starts, ends in models.sequence():
            compare(await infer(way, "vad", inputs, sequence_id=9, sequence_start=starts, sequence_end=ends), outputs)
        read = await infer(way, "chat", {"text_input": np.array([PROMPT], object)}, max_tokens=6)
        assert read("text_output")[0] in (text, text.encode())
    await rest.close()
    await grpc.close()


def check_openai(address: str, models: Models, text: str, chat_text: str) -> None:
    openai = module("openai")
    client = openai.OpenAI(base_url=f"http://{address}/v1", api_key=KEY, max_retries=0)
    assert [model.id for model in client.models.list()] == ["chat", "embed", "image", "vad"]
    refused(client.with_options(api_key="wrong").models.list, "401")
    refused(lambda: client.models.retrieve("absent"), "404")

    tokenizer = module("tokenizers").Tokenizer.from_file(str(models.encoder / "tokenizer.json"))
    expected, count = [], 0
    for sentence in SENTENCES:
        encoding = tokenizer.encode(sentence)
        ids = np.array([encoding.ids[: sum(encoding.attention_mask)]])
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = run(models.encoder / "model.onnx", inputs)["last_hidden_state"][0].mean(0)
        expected.append(mean / np.linalg.norm(mean))
        count += ids.size
    for form in ({}, {"encoding_format": "float"}):
        answer = client.embeddings.create(model="embed", input=SENTENCES, **form)
        np.testing.assert_allclose([item.embedding for item in answer.data], expected, atol=1e-5)
        assert answer.usage.prompt_tokens == count
    refused(lambda: client.embeddings.create(model="embed", input="cat " * 600), "truncate")

    greedy = {"model": "chat", "max_tokens": 6, "temperature": 0}
    assert client.completions.create(prompt=PROMPT, **greedy).choices[0].text == text
    assert (
        "".join(part.choices[0].text for part in client.completions.create(prompt=PROMPT, stream=True, **greedy))
        == text
    )
    messages = [{"role": "user", "content": PROMPT}]
    whole = client.chat.completions.create(messages=messages, **greedy)
    with client.chat.completions.stream(messages=messages, stream_options={"include_usage": True}, **greedy) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for answer in (whole, streamed):
        assert (answer.choices[0].message.role, answer.choices[0].message.content) == ("assistant", chat_text)
    assert whole.usage == streamed.usage and 1 <= whole.usage.completion_tokens <= 6
    refused(
        lambda: client.chat.completions.create(messages=messages, frequency_penalty=1, **greedy), "frequency_penalty"
    )


def check_metrics(address: str) -> None:
    page = module("requests").get(f"http://{address}/metrics", headers=AUTHORIZATION, timeout=60).text
    families = module("prometheus_client.openmetrics.parser").text_string_to_metric_families(page)
    assert {"ringmail_requests", "ringmail_run_seconds"} <= {family.name for family in families}


def check_all(binary: str, models: Models) -> None:
    named = {"embed": models.encoder, "image": models.image, "vad": models.vad, "chat": models.decoder}
    command = [
        binary,
        "serve",
        "--listen",
        "127.0.0.1:0",
        "--settings",
        str(ROOT / "configs/serve.toml"),
        "--load-by-request",
    ]
    command += [f"{name}={path}" for name, path in named.items()]
    texts = json.dumps([greedy_text(binary, models), greedy_text(binary, models, "--chat")])
    # The clients would otherwise send even loopback's requests to a proxy.
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env={**environment, "RINGMAIL_API_KEY": KEY}
    ) as server:
        try:
            assert server.stdout
            ready, address = server.stdout.readline().split()
            assert ready == "ready"
            for client in ("http", "grpc", "kserve", "openai"):
                own = ["--client", client, address, texts]
                subprocess.run([sys.executable, *sys.argv, *own], check=True, timeout=300, env=environment)
                print(f"{client}: right")
            server.send_signal(signal.SIGTERM)
            assert server.wait(timeout=60) == 0
        finally:
            server.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the ringmail command")
    parser.add_argument("--encoder", type=Path, default=DATA / "encoder", help="a folder with a BERT's model.onnx")
    parser.add_argument("--image", type=Path, default=DATA / "serving/image.onnx", help="a classifier")
    parser.add_argument("--vad", type=Path, default=DATA / "sessions/detector.onnx", help="Silero VAD")
    parser.add_argument("--decoder", type=Path, default=DATA / "decoder", help="a folder with a chat template")
    parser.add_argument("--client", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    models = Models(args.encoder, args.image, args.vad, args.decoder)
    if not args.client:
        return check_all(args.binary, models)
    client, address, texts = args.client
    text, chat_text = json.loads(texts)
    if client == "kserve":
        asyncio.run(check_kserve(address, models, text))
    elif client == "openai":
        check_openai(address, models, text, chat_text)
        check_metrics(address)
    else:
        check_triton(client, address, models, text)


if __name__ == "__main__":
    main()
