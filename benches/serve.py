#!/usr/bin/env python3
"""Times `ringmail serve` on /v1/embeddings, beside ONNX Runtime behind FastAPI and uvicorn, and beside the library in process.

    cargo build --release -p ringmail-cli -p ringmail-serve --bin ringmail --example in_process
    benches/serve.py FOLDER

FOLDER is all-MiniLM-L6-v2, with tokenizer.json and model.onnx or onnx/model.onnx. It needs Linux, and the packages
of scripts/serve-requirements.txt, which bring FastAPI and uvicorn.
The contenders take turns, and each figure is the median of the rounds.

With --overload SECONDS, ringmail alone is offered five times its capacity, among clients that send rubbish or vanish.
Every answer is compared with the one that its sentence gets alone.
"""

import argparse
import array
import asyncio
import base64
import importlib
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from service_load import Connection, connect, cosine, memory_mb

ROOT = Path(__file__).resolve().parent.parent
ROUTE = "/v1/embeddings"
CLIENTS = 32
WORDS = "the a of in and to river bank rates cat sleeps engine quickly unremarkable weather tomorrow 2024 , ."
module: Callable[[str], Any] = importlib.import_module


def make_sentences(count: int) -> list[str]:
    """Most have 5 to 30 words, and a few over 100, as queries and passages do."""
    dice = random.Random(1)
    lengths = (min(150, 2 + int(dice.lognormvariate(2.6, 0.8))) for _ in range(count))
    return [" ".join(dice.choices(WORDS.split(), k=length)) for length in lengths]


SENTENCES = make_sentences(256)
# OpenAI's own client asks for base64.
BODIES = [json.dumps({"model": "embed", "input": text, "encoding_format": "base64"}).encode() for text in SENTENCES]


def serve_peer(model: Path, tokenizer_file: Path, threads: int) -> None:
    """The usual service: each request is one run, on FastAPI's pool of threads."""
    np, ort, app = module("numpy"), module("onnxruntime"), module("fastapi").FastAPI()
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    session, tokenizer = (
        ort.InferenceSession(model, options),
        module("tokenizers").Tokenizer.from_file(str(tokenizer_file)),
    )

    def embed(request: dict[str, str]) -> Any:
        encoding = tokenizer.encode(request["input"])
        ids = np.array([encoding.ids[: sum(encoding.attention_mask)]])
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = session.run(None, inputs)[0][0].mean(0)
        vector = base64.b64encode(mean / np.linalg.norm(mean)).decode()
        return {
            "data": [{"object": "embedding", "index": 0, "embedding": vector}],
            "usage": {"prompt_tokens": ids.size},
        }

    app.post(ROUTE)(embed)
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(f"ready 127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn = module("uvicorn")
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


def vector(body: bytes) -> list[float]:
    return array.array("f", base64.b64decode(json.loads(body)["data"][0]["embedding"])).tolist()


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def percentile(times: list[float], share: float) -> float:
    return sorted(times)[int(len(times) * share)]


class Contender:
    """A process that embeds sentences: over HTTP, or else as lines of its standard input ask."""

    def __init__(self, stack: ExitStack, command: list[Any], is_server: bool = True) -> None:
        self.process = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        stack.callback(self.process.kill)
        assert self.process.stdout
        self.port = int(self.process.stdout.readline().rsplit(":", 1)[1]) if is_server else 0

    async def latencies(self, clients: int, count: int) -> list[float]:
        """The seconds that each of so many sentences took, with each client sending its next as it gets its last."""
        if not self.port:
            assert self.process.stdin and self.process.stdout
            print(clients, count, file=self.process.stdin, flush=True)
            return list(json.loads(self.process.stdout.readline()))
        numbers, times = iter(range(count)), [0.0] * count

        async def client(connection: Connection) -> None:
            for number in numbers:
                start = time.perf_counter()
                status, body = await connection.ask(ROUTE, BODIES[number % len(BODIES)])
                times[number] = time.perf_counter() - start
                assert status == 200, body
            connection.writer.close()

        await asyncio.gather(*[client(await connect(self.port)) for _ in range(clients)])
        return times

    def alone(self, count: int) -> list[float]:
        """The same for one client, on a plain socket, as asyncio would add time of its own."""
        times = []
        with socket.create_connection(("127.0.0.1", self.port)) as connection:
            for body in BODIES[:count]:
                request = f"POST {ROUTE} HTTP/1.1\r\nhost: a\r\ncontent-length: {len(body)}\r\n\r\n".encode() + body
                start, answer = time.perf_counter(), b""
                connection.sendall(request)
                while not answer.endswith(b"}}"):
                    answer += (more := connection.recv(1 << 16))
                    assert more and answer.startswith(b"HTTP/1.1 200"), answer
                times.append(time.perf_counter() - start)
        return times

    async def under_load(self, count: int) -> list[float]:
        """Requests a second, and milliseconds at p50, at p99 and of CPU for each."""
        start, cpu = time.perf_counter(), cpu_seconds(self.process.pid)
        times = await self.latencies(CLIENTS, count)
        rate, cpu = count / (time.perf_counter() - start), cpu_seconds(self.process.pid) - cpu
        return [rate, percentile(times, 0.5) * 1e3, percentile(times, 0.99) * 1e3, cpu / count * 1e3]

    async def vectors(self, count: int) -> list[list[float]]:
        connection = await connect(self.port)
        return [vector((await connection.ask(ROUTE, body))[1]) for body in BODIES[:count]]


async def compare(contenders: dict[str, Contender], rounds: int, count: int) -> None:
    server, library, *peers = contenders.values()
    for peer in peers:
        pairs = zip(await server.vectors(8), await peer.vectors(8), strict=True)
        assert all(cosine(ours, theirs) > 0.9999 for ours, theirs in pairs)
    for contender in contenders.values():
        await contender.latencies(CLIENTS, 2 * CLIENTS)
    figures = [[await contender.under_load(count) for contender in contenders.values()] for _ in range(rounds)]
    medians = [[statistics.median(column) for column in zip(*own)] for own in zip(*figures)]
    print(f"{CLIENTS} clients, {count} sentences a round\n{'':32}requests/s   p50 ms   p99 ms   CPU ms")
    for name, (rate, p50, p99, cpu) in zip(contenders, medians, strict=True):
        print(f"{name:32}{rate:10.0f}{p50:9.1f}{p99:9.1f}{cpu:9.2f}")
    print(f"throughput: {medians[0][0] / max(row[0] for row in medians[2:]):.2f}x that of the quicker peer")
    print(f"CPU time for a request: {medians[0][3] / medians[1][3]:.2f}x the library's")

    # Each sentence's quickest time is the one that the rest of the machine has disturbed least.
    alone = [[server.alone(32), await library.latencies(1, 32)] for _ in range(3 * rounds)]
    served, run = ([min(times) for times in zip(*own)] for own in zip(*alone))
    extra = statistics.median(one - other for one, other in zip(served, run, strict=True))
    print(
        f"one client: {extra * 1e6:.0f} us more than the run alone, which takes {statistics.median(run) * 1e6:.0f} us"
    )


async def overload(server: Contender, seconds: float) -> None:
    expected = await server.vectors(len(BODIES))
    capacity = (await server.under_load(2 * len(BODIES)))[0]
    dice, endings, idle, resident = random.Random(2), Counter[str](), list[Connection](), list[float]()
    times: dict[int, list[float]] = {200: [], 429: []}

    async def honest() -> str:
        number, start = dice.randrange(len(BODIES)), time.perf_counter()
        connection = idle.pop(0) if idle else await connect(server.port)
        status, body = await connection.ask(ROUTE, BODIES[number])
        idle.append(connection)
        times[status].append(time.perf_counter() - start)
        return "WRONG" if status == 200 and cosine(vector(body), expected[number]) < 0.99999 else str(status)

    async def rough() -> str:
        connection, body = await connect(server.port), dice.choice(BODIES)
        try:
            if dice.random() < 0.5:
                connection.send(ROUTE, body, cut=dice.choice([None, 20, 110]))
                await asyncio.sleep(dice.random() / 5)
                return "vanished"
            wrong = b'{"inputs": [{"name": "input_ids", "datatype": "INT64", "shape": [4000000000, 9], "data": [1]}]}'
            route, body = dice.choice(
                [(ROUTE, body[:-5]), (ROUTE, b'{"input": 1.5}'), ("/v2/models/embed/infer", wrong)]
            )
            status = (await connection.ask(route, body))[0]
            return f"rubbish {status}" if status in (400, 429) else "WRONG"
        finally:
            connection.writer.transport.abort()

    async def count(request: Callable[[], Awaitable[str]]) -> None:
        endings[await request()] += 1

    start, sent = time.perf_counter(), 0
    async with asyncio.TaskGroup() as requests:
        while (elapsed := time.perf_counter() - start) < seconds:
            while sent < 5 * capacity * elapsed:
                sent += 1
                requests.create_task(count(honest))
                if sent % 50 == 0:
                    requests.create_task(count(rough))
            if len(resident) < 10 * elapsed / seconds - 0.5:
                resident.append(memory_mb(server.process.pid, "VmRSS"))
            await asyncio.sleep(0.01)
    elapsed = time.perf_counter() - start
    print(
        f"capacity {capacity:.0f} requests/s; offered {sent / seconds:.0f}/s; served {endings['200'] / elapsed:.0f}/s"
    )
    print(f"endings: {dict(endings)}")
    print("p99:", ", ".join(f"{percentile(own, 0.99) * 1e3:.0f} ms for {status}" for status, own in times.items()))
    print("resident MB at each tenth:", *(f"{size:.0f}" for size in resident))
    assert "WRONG" not in endings and max(resident[5:]) <= 1.1 * max(resident[:5])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--built", type=Path, default=ROOT / "target/release", help="where cargo has left the programs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=1024, help="for each contender in each round")
    parser.add_argument("--setting", action="append", default=[], help="a line for the model's settings; repeatable")
    parser.add_argument("--overload", type=float, metavar="SECONDS")
    parser.add_argument("--peer", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    model = next(path for name in ("model.onnx", "onnx/model.onnx") if (path := args.folder / name).exists())
    tokenizer = args.folder / "tokenizer.json"
    if args.peer is not None:
        return serve_peer(model, tokenizer, args.peer)

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        settings, sentences = scratch / "serve.toml", scratch / "sentences.json"
        settings.write_text("\n".join(["[models.embed]", "pooling = 'mean'", "normalize = true", *args.setting]))
        sentences.write_text(json.dumps(SENTENCES))
        command = [args.built / "ringmail", "serve", "--listen", "127.0.0.1:0", "--settings", settings]
        server = Contender(stack, [*command, f"embed={args.folder}"])
        if args.overload:
            return asyncio.run(overload(server, args.overload))
        peer = [sys.executable, __file__, args.folder, "--peer"]
        contenders = {
            "ringmail serve": server,
            "ringmail in process": Contender(
                stack, [args.built / "examples/in_process", model, tokenizer, sentences], False
            ),
            "ONNX Runtime, default threads": Contender(stack, [*peer, "0"]),
            "ONNX Runtime, a thread a run": Contender(stack, [*peer, "1"]),
        }
        asyncio.run(compare(contenders, args.rounds, args.requests))


if __name__ == "__main__":
    main()
