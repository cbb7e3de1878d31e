"""Makes `import onnxruntime` give this package."""

import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterable
from types import ModuleType

from . import _native, backend, errors

# The release of ONNX Runtime whose interface this follows. Packages compare it with the oldest that they can use.
FOLLOWED_VERSION = "1.32.0"


def get_build_info() -> str:
    return f"ringmail {_native.VERSION}"


def _ignore(*arguments: object, **keywords: object) -> None:
    """ringmail sends no telemetry, has no logger of ONNX Runtime's, and finds NVIDIA's libraries itself."""


disable_telemetry_events = enable_telemetry_events = preload_dlls = _ignore
set_default_logger_severity = set_default_logger_verbosity = _ignore


def _add(name: str, content: dict[str, object], folders: Iterable[str] = ()) -> None:
    spec = importlib.machinery.ModuleSpec(name, None, origin="ringmail", is_package=True)
    spec.submodule_search_locations = list(folders)
    module = importlib.util.module_from_spec(spec)
    vars(module).update(content)
    _register(name, module)


def _register(name: str, module: ModuleType) -> None:
    sys.modules[name] = module
    parent, _, last = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], last, module)


def install_as_onnxruntime() -> None:
    """Makes `import onnxruntime` give this package, in this process. Call it before importing anything that uses that.

    If ONNX Runtime is installed too, its tools that are plain Python, such as `onnxruntime.quantization`, are still found.
    """
    if (present := sys.modules.get("onnxruntime")) is not None:
        if getattr(present.__spec__, "origin", None) == "ringmail":
            return
        raise ImportError(
            "onnxruntime has been imported already; call install_as_onnxruntime() before anything does that"
        )
    package, real = sys.modules[__name__.rpartition(".")[0]], importlib.util.find_spec("onnxruntime")
    names: dict[str, object] = {name: getattr(package, name) for name in package.__all__}
    exceptions = {name: value for name, value in vars(errors).items() if isinstance(value, type)}
    _add("onnxruntime", names | {"__version__": FOLLOWED_VERSION}, (real and real.submodule_search_locations) or ())
    _register("onnxruntime.backend", backend)
    _add("onnxruntime.capi", {})
    # Programs reach into these for the exceptions, and for the classes that they name in annotations.
    for inner in ("_pybind_state", "onnxruntime_pybind11_state", "onnxruntime_inference_collection"):
        _add(f"onnxruntime.capi.{inner}", names | exceptions)
