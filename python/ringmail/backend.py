"""The interface that ONNX's own test runner, `onnx.backend.test`, expects of a runtime."""

from collections.abc import Mapping
from typing import Any

from .providers import get_device
from .session import InferenceSession


class BackendRep:
    def __init__(self, session: InferenceSession) -> None:
        self._session = session

    def run(self, inputs: Any, **ignored: object) -> list[Any]:
        """`inputs` is one array, a list of them in the model's order, or a mapping by name."""
        if not isinstance(inputs, Mapping):
            names = (declared.name for declared in self._session.get_inputs())
            inputs = dict(zip(names, inputs if isinstance(inputs, list | tuple) else [inputs]))
        return self._session.run(None, inputs)


def supports_device(device: str) -> bool:
    return device == "CPU" or (device in ("CUDA", "GPU") and get_device() == "GPU")


def is_compatible(model: Any, device: str = "CPU", **ignored: object) -> bool:
    return supports_device(device)


def prepare(model: Any, device: str = "CPU", **ignored: object) -> BackendRep:
    """`model` is a `ModelProto`, its bytes or its path."""
    content = model.SerializeToString() if hasattr(model, "SerializeToString") else model
    return BackendRep(InferenceSession(content, device="cpu" if device == "CPU" else "gpu:0"))


def run_model(model: Any, inputs: Any, device: str = "CPU", **ignored: object) -> list[Any]:
    return prepare(model, device).run(inputs)
