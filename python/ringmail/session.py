"""`InferenceSession`."""

import dataclasses
import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal, TypeAlias

from . import _native, _process, errors
from ._loaded import Loaded
from .descriptions import ModelMetadata, NodeArg, Plan, Stats
from .engine import Engine, Path, default_engine
from .options import Batching, LoadOptions, RunOptions, SessionOptions
from .providers import CPU, CUDA, ProviderOptions, Providers, choose_device
from .values import IOBinding, OrtValue

Names: TypeAlias = Sequence[str] | None
Feed: TypeAlias = Mapping[str, Any]


class InferenceSession:
    """A loaded model. Any number of threads and tasks may run it at once, and so may a forked child.

    The first four arguments are ONNX Runtime's, and its other keywords are ignored. `device` wins over `providers`. It is
    `cpu`, `gpu:0` and so on, or `auto`, which goes by the shapes of `example_inputs`. Runs beyond `max_runs` wait in a
    queue, and those beyond `max_queued` fail as `Overloaded`.
    """

    def __init__(
        self,
        path_or_bytes: Path | bytes,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: ProviderOptions | None = None,
        *,
        engine: Engine | None = None,
        device: str | None = None,
        example_inputs: Feed | None = None,
        precision: Literal["float32", "bfloat16", "float16"] | None = None,
        batching: Batching | None = None,
        max_runs: int | None = None,
        max_queued: int | None = None,
        **ignored: object,
    ) -> None:
        engine, options = engine or default_engine(), sess_options or SessionOptions()
        # Optimum reads this name.
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._options, self._sizes = options, dict(options._sizes)
        device = device or choose_device(engine, providers, provider_options)
        threads = max(options.intra_op_num_threads, 0)
        load = LoadOptions(device, dict(example_inputs or {}), threads, precision, batching, max_runs, max_queued)
        self._loaded = Loaded(engine, _read(engine, path_or_bytes), load)
        if options._weights:
            self.swap_weights(options._weights)
        self._trace_prefix = options.profile_file_prefix if options.enable_profiling else None
        if options.enable_profiling:
            engine._here().start_trace(1)

    def _here(self) -> Loaded:
        """The model in this process. A forked child loads it again when it first needs it."""
        if self._loaded.process is not _process.current:
            with _process.current.lock:
                if self._loaded.process is not _process.current:
                    self._loaded = self._loaded.again(self._loaded.options)
        return self._loaded

    def _net_for(self, output_names: Names, feed: dict[str, Any]) -> _native.Net:
        loaded = self._loaded if self._loaded.process is _process.current else self._here()
        return loaded.net_for(feed.keys(), output_names)

    def run(self, output_names: Names, input_feed: Feed, run_options: RunOptions | None = None) -> list[Any]:
        """Returns the named outputs, or all of them. Other threads go on meanwhile, but must not write to the inputs."""
        feed = input_feed if isinstance(input_feed, dict) else dict(input_feed)
        return self._net_for(output_names, feed).run(output_names, feed, run_options)

    def submit(
        self, output_names: Names, input_feed: Feed, run_options: RunOptions | None = None
    ) -> "Future[list[Any]]":
        """Starts a run, and returns at once. Cancelling the future ends it. Do not write to the inputs until it is done."""
        feed = dict(input_feed)
        return _process.current.submit(self._net_for(output_names, feed), output_names, feed, run_options)

    async def arun(self, output_names: Names, input_feed: Feed, run_options: RunOptions | None = None) -> list[Any]:
        """As `run`, for asyncio. It holds no thread, and cancelling the task ends the run."""
        # Here, because importing it takes longer than all of this package.
        import asyncio

        return await asyncio.wrap_future(self.submit(output_names, input_feed, run_options))

    def run_async(
        self,
        output_names: Names,
        input_feed: Feed,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Starts a run, and later calls `callback` with its outputs, `user_data` and an error, which is empty if none."""

        def report(future: "Future[list[Any]]") -> None:
            error = future.exception()
            callback([] if error else future.result(), user_data, str(error or ""))

        self.submit(output_names, input_feed, run_options).add_done_callback(report)

    def run_with_ort_values(
        self, output_names: Names, input_dict_ort_values: Mapping[str, OrtValue], run_options: RunOptions | None = None
    ) -> list[OrtValue]:
        return [OrtValue(array) for array in self.run(output_names, input_dict_ort_values, run_options)]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not iobinding._outputs:
            raise errors.InvalidArgument("no output is bound")
        iobinding._keep(self.run(list(iobinding._outputs), iobinding._feed(), run_options))

    def swap_weights(self, weights: Feed) -> None:
        """Replaces weights by name, all at once, with copies of these arrays. Runs under way keep the old ones."""
        self._here().net.swap(dict(weights))

    def _described(self, declarations: list[tuple[str, str, list[int | str | None]]]) -> list[NodeArg]:
        def fixed(size: int | str | None) -> int | str | None:
            return self._sizes.get(size, size) if isinstance(size, str) else size

        return [NodeArg(name, kind, [fixed(size) for size in shape]) for name, kind, shape in declarations]

    def get_inputs(self) -> list[NodeArg]:
        return self._described(self._loaded.graph.inputs())

    def get_outputs(self) -> list[NodeArg]:
        return self._described(self._loaded.graph.outputs())

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._described(self._loaded.graph.defaulted_inputs())

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(*self._loaded.graph.metadata())

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        device = self._loaded.options.device
        devices = self.plan().ops_by_device if device == "auto" else [device]
        gpus = [name.rpartition(":")[2] for name in devices if "gpu:" in name]
        return {CUDA: {"device_id": gpus[0]}, CPU: {}} if gpus else {CPU: {}}

    def set_providers(
        self, providers: Providers | None = None, provider_options: ProviderOptions | None = None
    ) -> None:
        """Loads the model again, if these name another device."""
        with _process.current.lock:
            loaded = self._loaded
            device = choose_device(loaded.engine, providers, provider_options)
            if device != loaded.options.device:
                self._loaded = loaded.again(dataclasses.replace(loaded.options, device=device))

    def disable_fallback(self) -> None:
        """A run that fails is never tried again on another device."""

    def enable_fallback(self) -> None:
        """Has no effect."""

    def plan(self) -> Plan:
        return Plan(*self._here().net.plan())

    def stats(self) -> Stats:
        counts = zip(*(net.stats() for net in self._here().nets()), strict=True)
        return Stats(*map(sum, counts))

    def end_profiling(self) -> str:
        """Writes the trace that `enable_profiling` began, and returns its path. That is empty if there is none."""
        if self._trace_prefix is None:
            return ""
        path, self._trace_prefix = f"{self._trace_prefix}_{time.time_ns() // 1_000_000}.json", None
        self._loaded.engine._here().end_trace().save(path)
        return path


def _read(engine: Engine, model: Path | bytes) -> _native.Graph:
    if isinstance(model, bytes):
        return engine._here().open_bytes(model)
    if not os.path.exists(model):
        raise errors.NoSuchFile(f"{os.fspath(model)}: there is no such file")
    return engine._here().open(model)
