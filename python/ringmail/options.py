"""The options of sessions and runs. Most of ONNX Runtime's only tune it, and are accepted with no effect."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal

from . import _native, errors


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass
class SessionOptions:
    """How a session is made."""

    intra_op_num_threads: int = 0
    """The most threads that one run uses, or 0 for all the engine's workers."""
    enable_profiling: bool = False
    """Traces runs until `InferenceSession.end_profiling`."""
    profile_file_prefix: str = "ringmail_profile"

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True

    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _sizes: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _weights: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Has `get_inputs` and `get_outputs` give this size for the dimensions of this name."""
        self._sizes[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Has no effect, as a net takes any size for a free dimension."""

    def add_initializer(self, name: str, value: Any) -> None:
        """Gives an array or an `OrtValue` in place of one of the model's weights."""
        self._weights[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        self._weights.update(zip(names, values, strict=True))

    def register_custom_ops_library(self, path: str) -> None:
        raise errors.NotImplemented(f"ringmail cannot use {path}, or any library of ONNX Runtime's custom operators")


@dataclass
class RunOptions:
    """The limits of the runs that are given it."""

    timeout: float | None = None
    """A run fails as `DeadlineExceeded` after this many seconds, its time in the queue included."""
    priority: Literal["low", "normal", "high"] = "normal"

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False

    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _token: _native.CancelToken = field(default_factory=_native.CancelToken, init=False, repr=False)

    @property
    def terminate(self) -> bool:
        """Setting it, from any thread, fails the runs under way and later ones as `Cancelled`, until it is cleared."""
        return self._token.is_cancelled()

    @terminate.setter
    def terminate(self, is_on: bool) -> None:
        if is_on:
            self._token.cancel()
        elif self._token.is_cancelled():
            self._token = _native.CancelToken()

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"the options have no entry `{key}`")
    return entries[key]


@dataclass(frozen=True)
class Batching:
    """Gathers runs that come close together into one, along the first axis. Each still gets the answer that it would alone."""

    max_rows: int
    max_delay: float
    """How many seconds the first run of a batch waits for others."""
    pad: dict[str, int] = field(default_factory=dict)
    """Inputs that may be padded with zeros, each with its axis."""
    trim: dict[str, tuple[int, str, int]] = field(default_factory=dict)
    """Outputs to cut back, each with its axis, and the input and axis that give its length."""
    row_axes: dict[str, int] = field(default_factory=dict)
    """Inputs and outputs whose rows are not on the first axis."""
    shared: Sequence[str] = ()
    """Small inputs that have no rows. Only runs with equal values of them are gathered."""


@dataclass(frozen=True)
class LoadOptions:
    """What the native part needs for each load of a session."""

    device: str
    example_inputs: dict[str, Any]
    threads: int
    precision: str | None
    batching: Batching | None
    max_runs: int | None
    max_queued: int | None
