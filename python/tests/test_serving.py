"""Threads, tasks and forks, and what the engine adds to ONNX Runtime's interface."""

import asyncio
import multiprocessing
import os
import queue
import re
import shutil
import subprocess
import sys
import tempfile
import time
import unittest
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import ringmail
from ringmail import errors
from small_models import COUNT, DATA, DOUBLE, FOR_EVER, ROOT, TWO_HEADS, as_lists, floats

PATIENCE = 60
CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


def wait_until(condition: Callable[[], bool]) -> None:
    end = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < end, "it never came about"
        time.sleep(0.001)


def in_forked_child(work: Callable[[], object]) -> object:
    context = multiprocessing.get_context("fork")
    answers = context.Queue()
    child = context.Process(target=lambda: answers.put(work()))
    child.start()
    try:
        return answers.get(timeout=PATIENCE)
    finally:
        child.kill()
        child.join()


class Serving(unittest.TestCase):
    def test_threads_overlap_on_one_session_and_a_run_can_be_terminated(self) -> None:
        session = ringmail.InferenceSession(COUNT, engine=ringmail.Engine(workers=2))
        options = ringmail.RunOptions(timeout=PATIENCE)
        with ThreadPoolExecutor() as pool:
            endless = pool.submit(session.run, None, FOR_EVER, options)
            wait_until(endless.running)
            totals = pool.map(lambda turns: session.run(None, {"turns": turns})[0], range(50))
            self.assertEqual(list(totals), list(range(50)))
            options.terminate = True
            self.assertRaises(errors.Cancelled, endless.result)
        options.terminate = False
        self.assertEqual(as_lists(session.run(None, {"turns": 3}, options)), [3])

    def test_a_deadline_and_a_full_queue_fail_a_run(self) -> None:
        session = ringmail.InferenceSession(COUNT, max_runs=1, max_queued=0)
        endless, refused = session.submit(None, FOR_EVER), session.submit(None, FOR_EVER)
        self.assertRaises(errors.Overloaded, refused.result, PATIENCE)
        endless.cancel()
        session = ringmail.InferenceSession(COUNT)
        self.assertRaises(errors.DeadlineExceeded, session.run, None, FOR_EVER, ringmail.RunOptions(timeout=0.01))
        self.assertRaises(errors.InvalidArgument, session.run, None, FOR_EVER, ringmail.RunOptions(timeout=-1))

    def test_awaited_runs_share_a_batch(self) -> None:
        engine = ringmail.Engine()
        session = ringmail.InferenceSession(DOUBLE, engine=engine, batching=ringmail.Batching(8, max_delay=PATIENCE))

        async def ask() -> list[list[Any]]:
            return await asyncio.gather(*(session.arun(None, {"x": floats(number)}) for number in range(8)))

        with engine.trace() as trace:
            answers = asyncio.run(ask())
        self.assertEqual([as_lists(answer) for answer in answers], [[[2 * number]] for number in range(8)])
        self.assertEqual((len(trace), session.stats().succeeded), (1, 8))

    def test_cancelling_a_task_ends_its_run(self) -> None:
        session = ringmail.InferenceSession(COUNT, max_runs=1)

        async def ask() -> list[Any]:
            endless = asyncio.create_task(session.arun(None, FOR_EVER))
            await asyncio.sleep(0.01)
            endless.cancel()
            return await asyncio.wait_for(session.arun(None, {"turns": 2}), PATIENCE)

        self.assertEqual(as_lists(asyncio.run(ask())), [2])

    def test_a_callback_gets_the_outputs_or_the_error(self) -> None:
        session, calls = ringmail.InferenceSession(DOUBLE), queue.Queue[tuple[Any, ...]]()
        session.run_async(None, {"x": floats(1)}, lambda *call: calls.put(call), "mine")
        outputs, data, error = calls.get(timeout=PATIENCE)
        self.assertEqual((as_lists(outputs), data, error), ([[2]], "mine", ""))
        session.run_async(None, {}, lambda *call: calls.put(call), None)
        self.assertIn("`x` is missing", calls.get(timeout=PATIENCE)[2])

    def test_answers_still_come_after_a_callback_exits(self) -> None:
        session = ringmail.InferenceSession(COUNT)
        options = ringmail.RunOptions(timeout=PATIENCE)
        with self.assertLogs("ringmail") as logs:
            session.run_async(None, FOR_EVER, lambda *_: sys.exit(), None, options)
            options.terminate = True
            wait_until(lambda: bool(logs.records))
        self.assertEqual(as_lists(session.submit(None, {"turns": 2}).result(PATIENCE)), [2])

    def test_a_list_gets_the_type_of_the_weight_that_it_replaces(self) -> None:
        session = ringmail.InferenceSession(DOUBLE)
        session.swap_weights({"w": [3]})
        self.assertEqual(as_lists(session.run(None, {"x": floats(2)})), [[6]])
        self.assertRaises(errors.Error, session.swap_weights, {"absent": [3]})

    def test_stats_count_the_runs_of_one_head(self) -> None:
        session = ringmail.InferenceSession(TWO_HEADS)
        session.run(None, {"x": floats(1), "z": floats(1)})
        session.run(["y"], {"x": floats(1)})
        self.assertEqual(session.stats().succeeded, 2)

    def test_providers_choose_among_simulated_gpus(self) -> None:
        engine = ringmail.Engine(simulate_gpus=2)
        self.assertEqual(
            [(it.name, it.is_simulated) for it in engine.devices()[1:]], [("gpu:0", True), ("gpu:1", True)]
        )
        with self.assertWarnsRegex(UserWarning, "Tensorrt"):
            providers: list[Any] = ["TensorrtExecutionProvider", (CUDA, {"device_id": 1}), CPU]
            session = ringmail.InferenceSession(DOUBLE, providers=providers, engine=engine)
        self.assertEqual((session.get_providers(), session.plan().ops_by_device), ([CUDA, CPU], {"gpu:1": 1}))
        with engine.trace() as trace:
            self.assertEqual(as_lists(session.run(None, {"x": floats(1)})), [[2]])
        self.assertIn("gpu:1", [step["device"] for step in trace.report()["path"]])
        session.set_providers([CPU])
        self.assertEqual((session.get_providers(), as_lists(session.run(None, {"x": floats(1)}))), ([CPU], [[2]]))

    def test_a_program_ends_with_runs_in_flight(self) -> None:
        program = f"""
import ringmail, threading
session = ringmail.InferenceSession({COUNT!r})
session.submit(None, {FOR_EVER})
threading.Thread(target=session.run, args=(None, {FOR_EVER}), daemon=True).start()
"""
        subprocess.run([sys.executable, "-c", program], timeout=PATIENCE, check=True)

    def test_the_manuals_examples_run(self) -> None:
        blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
        self.assertGreater(len(blocks), 2)
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy(DATA / "encoder/model.onnx", folder)
            subprocess.run([sys.executable, "-c", "\n".join(blocks)], cwd=folder, timeout=PATIENCE, check=True)


@unittest.skipUnless(hasattr(os, "fork"), "this system cannot fork")
class Forks(unittest.TestCase):
    def test_a_child_runs_a_model_whose_file_is_gone(self) -> None:
        for name in ["encoder", "halves"]:
            with tempfile.TemporaryDirectory() as folder:
                session = ringmail.InferenceSession(shutil.copy(DATA / name / "model.onnx", Path(folder)))
            feed = {
                it.name: np.ones([size if isinstance(size, int) else 3 for size in it.shape], int).tolist()
                for it in session.get_inputs()
            }

            def answer(session: ringmail.InferenceSession = session, feed: dict[str, Any] = feed) -> object:
                return as_lists(session.run(None, feed))

            self.assertEqual(in_forked_child(answer), answer())

    def test_children_and_their_children_have_the_latest_weights_while_the_parent_is_busy(self) -> None:
        engine = ringmail.Engine(workers=2, simulate_gpus=1)
        endless = ringmail.InferenceSession(COUNT, engine=engine).submit(None, FOR_EVER)
        self.addCleanup(endless.cancel)
        for device in ["cpu", "gpu:0"]:
            session = ringmail.InferenceSession(DOUBLE, engine=engine, device=device)
            session.swap_weights({"w": floats(7)})

            def awaited(session: ringmail.InferenceSession = session) -> object:
                return as_lists(asyncio.run(session.arun(None, {"x": floats(1)})))

            def and_its_child(awaited: Callable[[], object] = awaited) -> object:
                return awaited(), in_forked_child(awaited)

            self.assertEqual((awaited(), in_forked_child(and_its_child)), ([[7]], ([[7]], [[7]])))
