#!/usr/bin/env python3
"""Start the service example on loopback, check its answers, and offer it ten times its capacity.

    cargo build --release --example service && benches/service_load.py target/release/examples/service

With --smoke only the answers and the graceful stop are checked, which needs no idle machine.
"""

import argparse
import asyncio
import json
import signal
import subprocess
import time
from collections import Counter

DEADLINE_MS = 1000
CONNECTIONS = 200
SECONDS = 5


class Connection:
    """One HTTP/1.1 connection that is kept alive."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer

    async def ask(self, path: str, body: bytes = b"") -> tuple[int, bytes]:
        head = f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
        self.writer.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
        answer = await self.reader.readuntil(b"\r\n\r\n")
        length = int(answer.split(b"content-length: ")[1].split()[0])
        return int(answer.split()[1]), await self.reader.readexactly(length)


async def connect(port: int) -> Connection:
    return Connection(*await asyncio.open_connection("127.0.0.1", port))


def sentences(count: int) -> bytes:
    return json.dumps(["the cat sleeps" + " in the sun" * (number % 4) for number in range(count)]).encode()


def cosine(one: list[float], other: list[float]) -> float:
    return sum(a * b for a, b in zip(one, other, strict=True))


async def check_answers(port: int) -> None:
    async def ask(path: str, body: bytes = b"") -> tuple[int, bytes]:
        return await (await connect(port)).ask(path, body)

    assert await ask("/health") == (200, b"ok\n")
    # Requests that arrive together share a batch and are padded to one length, which must not change their answers.
    together = await asyncio.gather(*(ask("/embed", sentences(count)) for count in (1, 4)))
    answers = [await ask("/embed", sentences(1)), *together]
    assert [status for status, _ in answers] == [200] * 3, answers
    alone, batched, four = (json.loads(body) for _, body in answers)
    assert len(four) == 4 and cosine(four[0], four[3]) < 0.999
    assert abs(cosine(alone[0], batched[0]) - 1) < 1e-4 and abs(cosine(alone[0], four[0]) - 1) < 1e-4
    assert b'ringmail_runs_total{outcome="succeeded"} 3\n' in (await ask("/metrics"))[1]
    assert (await ask("/embed", b"[]"))[0] == 400
    assert (await ask("/embed", b"[1]"))[0] == 422
    assert (await ask("/embed", sentences(2500)))[0] == 413


async def offer(port: int, connections: int, rate: float) -> list[tuple[int, float]]:
    """Send `rate` requests a second. Latency counts from when each was due, so a slow answer hides nothing."""
    pool = [await connect(port) for _ in range(connections)]
    body, start = sentences(16), time.perf_counter()
    results: list[tuple[int, float]] = []

    async def send(number: int, connection: Connection) -> None:
        while (due := start + number / rate) < start + SECONDS and time.perf_counter() < start + SECONDS:
            await asyncio.sleep(due - time.perf_counter())
            status, _ = await connection.ask("/embed", body)
            results.append((status, (time.perf_counter() - due) * 1000))
            number += connections

    await asyncio.gather(*(send(number, connection) for number, connection in enumerate(pool)))
    return results


async def overload(port: int) -> None:
    capacity = len(await offer(port, 4, 1e9)) / SECONDS
    results = await offer(port, CONNECTIONS, 10 * capacity)
    statuses = Counter(status for status, _ in results)
    print(f"capacity {capacity:.0f} requests/s; offered {len(results) / SECONDS:.0f}/s; answers {dict(statuses)}")
    for name, chosen in (("all", set(statuses)), ("served", {200})):
        times = sorted(ms for status, ms in results if status in chosen)
        print(f"p99 of {name}: {times[len(times) * 99 // 100]:.0f} ms, against a deadline of {DEADLINE_MS} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("service", help="the built example")
    parser.add_argument("--smoke", action="store_true")
    parser.add_argument("--model", help="the model's folder, in place of the one from the hub")
    args = parser.parse_args()
    model = ["--model", args.model] if args.model else []
    with subprocess.Popen([args.service, *model, "127.0.0.1:0"], stdout=subprocess.PIPE, text=True) as service:
        try:
            assert service.stdout
            port = int(service.stdout.readline().rsplit(":", 1)[1])
            asyncio.run(asyncio.wait_for(check_answers(port), 120))
            if not args.smoke:
                asyncio.run(asyncio.wait_for(overload(port), 120))
            service.send_signal(signal.SIGTERM)
            assert service.communicate(timeout=120)[0] == "stopped\n" and service.returncode == 0
            print("the service answered as it should, and stopped gracefully")
        finally:
            service.kill()


if __name__ == "__main__":
    main()
