"""Engines, their devices and their traces."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

from . import _native, _process, errors

Path: TypeAlias = str | os.PathLike[str]


class Device(NamedTuple):
    name: str
    """`cpu`, `gpu:0` and so on."""
    description: str
    is_simulated: bool
    is_healthy: bool


class Trace:
    """The runs that `Engine.trace` has recorded. It can be read once that block has ended."""

    def __init__(self) -> None:
        self._recorded: _native.Trace | None = None

    def _ended(self) -> _native.Trace:
        if self._recorded is None:
            raise errors.InvalidArgument("a trace can be read only after its `with` block")
        return self._recorded

    def __len__(self) -> int:
        """The number of runs."""
        return len(self._ended())

    def save(self, path: Path) -> None:
        """Writes a file for Perfetto or `ringmail report`."""
        self._ended().save(path)

    def save_html(self, path: Path) -> None:
        """Writes a page about the slowest run."""
        self._ended().save_html(path)

    def report(self) -> dict[str, Any]:
        """Where the slowest run's time went, as `ringmail report --json` gives it."""
        report: dict[str, Any] = json.loads(self._ended().report())
        return report


class Engine:
    """A pool of CPU workers, and any GPUs. It ends when it and its sessions are gone.

    `settings` is the path of a TOML file, over which the other arguments win.
    """

    def __init__(
        self,
        *,
        settings: Path | None = None,
        workers: int | None = None,
        simulate_gpus: int | None = None,
        max_runs: int | None = None,
        max_queued: int | None = None,
        seed: int | None = None,
    ) -> None:
        path = None if settings is None else os.path.abspath(settings)
        self._arguments = (path, workers, simulate_gpus, max_runs, max_queued, seed)
        self._built = _native.Engine(*self._arguments)
        self._built_in = _process.current

    def _here(self) -> _native.Engine:
        """The native engine of this process."""
        if self._built_in is not _process.current:
            with _process.current.lock:
                if self._built_in is not _process.current:
                    self._built = _native.Engine(*self._arguments)
                    self._built_in = _process.current
        return self._built

    def devices(self) -> list[Device]:
        """The CPU, and then the GPUs. Unless those are simulated, this starts the CUDA driver to find them."""
        return [Device(*device) for device in self._here().devices()]

    @contextmanager
    def trace(self, every: int = 1) -> Iterator[Trace]:
        """Records one in `every` of each session's runs within a `with` block. An engine has one trace at a time."""
        engine, trace = self._here(), Trace()
        engine.start_trace(every)
        try:
            yield trace
        finally:
            trace._recorded = engine.end_trace()


_default: Engine | None = None


def default_engine() -> Engine:
    """The engine of the sessions that name none. Unless one was set, it has the default settings."""
    global _default
    with _process.current.lock:
        if _default is None:
            _default = Engine()
        return _default


def set_default_engine(engine: Engine) -> None:
    """Has later sessions use this engine, those that other packages make too."""
    global _default
    _default = engine
