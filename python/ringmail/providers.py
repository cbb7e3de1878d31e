"""ONNX Runtime's execution providers, as ringmail's devices. CUDA's stands for any GPU, real or simulated."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from . import errors
from .engine import Engine, default_engine

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
Providers: TypeAlias = Sequence[str | tuple[str, Mapping[Any, Any]]]
ProviderOptions: TypeAlias = Sequence[Mapping[Any, Any] | None]


def get_all_providers() -> list[str]:
    return [CUDA, CPU]


def get_available_providers() -> list[str]:
    return [CUDA, CPU] if get_device() == "GPU" else [CPU]


def get_device() -> str:
    return "GPU" if len(default_engine().devices()) > 1 else "CPU"


def choose_device(engine: Engine, providers: Providers | None, options: ProviderOptions | None) -> str:
    """The device of the first provider that is there. As in ONNX Runtime, each that is not gives a warning."""
    providers = [providers] if isinstance(providers, str) else providers or []
    if options and len(options) != len(providers):
        raise errors.InvalidArgument(f"there are {len(providers)} providers, but options for {len(options)}")
    for index, provider in enumerate(providers):
        name, own = (provider, options[index] if options else None) if isinstance(provider, str) else provider
        if name == CPU:
            break
        gpu = f"gpu:{(own or {}).get('device_id', 0)}"
        if name == CUDA and any(device.name == gpu for device in engine.devices()):
            return gpu
        reason = f"there is no {gpu}" if name == CUDA else "ringmail does not have it"
        warnings.warn(f"{name} is passed over, as {reason}", stacklevel=3)
    return "cpu"
