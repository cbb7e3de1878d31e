"""Runs ONNX models on a CPU pool and GPUs, with the interface of ONNX Runtime's Python module.

    session = ringmail.InferenceSession("model.onnx")
    outputs = session.run(None, {"input": array})

`install_as_onnxruntime` puts packages that import `onnxruntime` on it too.
"""

from . import _native, errors
from .alias import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_build_info,
    install_as_onnxruntime,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from .descriptions import ModelMetadata, NodeArg, Plan, Stats
from .engine import Device, Engine, Trace, default_engine, set_default_engine
from .options import Batching, ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from .providers import get_all_providers, get_available_providers, get_device
from .session import InferenceSession
from .values import IOBinding, OrtValue

__version__ = _native.VERSION
__all__ = [
    "Batching",
    "Device",
    "Engine",
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "Plan",
    "RunOptions",
    "SessionOptions",
    "Stats",
    "Trace",
    "default_engine",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "errors",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "install_as_onnxruntime",
    "preload_dlls",
    "set_default_engine",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]
