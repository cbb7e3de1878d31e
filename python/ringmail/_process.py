"""What belongs to one process. A forked child has none of its parent's threads, and so starts afresh."""

import itertools
import logging
import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from . import _native
from .options import RunOptions


class Process:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Held while an engine is built or a session is loaded again, so that each is done once."""
        self._runs = _native.Background()
        self._futures: dict[int, Future[list[Any]]] = {}
        self._keys = itertools.count()
        self._thread: threading.Thread | None = None

    def submit(
        self, net: _native.Net, wanted: Sequence[str] | None, feed: dict[str, Any], options: RunOptions | None
    ) -> "Future[list[Any]]":
        """Starts a run that no thread waits for."""
        if self._thread is None:
            self._start_thread()
        key = next(self._keys)
        future = self._futures[key] = Future()
        future.add_done_callback(lambda _: self._forget(key))
        try:
            self._runs.start(key, net, wanted, feed, options)
        except BaseException:
            future.cancel()
            raise
        return future

    def _start_thread(self) -> None:
        with self.lock:
            if self._thread is None:
                thread = threading.Thread(target=self._answer_all, name="ringmail-answers", daemon=True)
                thread.start()
                self._thread = thread

    def _forget(self, key: int) -> None:
        if self._futures.pop(key).cancelled():
            self._runs.cancel(key)

    def _answer_all(self) -> None:
        while True:
            # In a function of its own, so that no answer stays in a variable while this waits.
            self._answer(self._runs.wait())

    def _answer(self, ended: list[tuple[int, list[Any] | BaseException]]) -> None:
        for key, answer in ended:
            future = self._futures.get(key)
            if future is None or not future.set_running_or_notify_cancel():
                continue
            try:
                if isinstance(answer, BaseException):
                    future.set_exception(answer)
                else:
                    future.set_result(answer)
            except BaseException:
                # A future lets through what is no `Exception`, such as `SystemExit`. Other runs still need this thread.
                logging.getLogger("ringmail").exception("the callback of a run raised an exception")


current = Process()


def _start_afresh() -> None:
    global current
    current = Process()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
