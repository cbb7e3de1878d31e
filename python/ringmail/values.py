"""`OrtValue` and `IOBinding`. Both hold NumPy arrays on the host, wherever a net runs."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import errors

# In the order of their numbers in ONNX, from 1.
_ONNX_TYPES = ["f4", "u1", "i1", "u2", "i2", "i4", "i8", "O", "?", "f2", "f8", "u4", "u8"]
_ONNX_NAMES = {"float32": "float", "float64": "double", "object": "string"}


def _dtype(element_type: DTypeLike | int) -> np.dtype[Any]:
    if not isinstance(element_type, int):
        return np.dtype(element_type)
    if not 1 <= element_type <= len(_ONNX_TYPES):
        raise errors.NotImplemented(f"NumPy has no counterpart of ONNX's element type {element_type}")
    return np.dtype(_ONNX_TYPES[element_type - 1])


def _check_host(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise errors.NotImplemented(f"values cannot be in the memory of `{device_type}`; keep them on the CPU")


def _array_at(device_type: str, element_type: DTypeLike | int, shape: Sequence[int], address: int) -> NDArray[Any]:
    """Memory that the caller keeps."""
    _check_host(device_type)
    dtype, count = _dtype(element_type), math.prod(shape)
    if count == 0:
        return np.empty(shape, dtype)
    if not address:
        raise errors.InvalidArgument("the address of a buffer is null")
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)


class OrtValue:
    """A tensor, which shares the memory of its array."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: NDArray[Any], device_type: str = "cpu", device_id: int = 0) -> "OrtValue":
        _check_host(device_type)
        return cls(np.require(numpy_obj, requirements="C"))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: DTypeLike | int, device_type: str = "cpu", device_id: int = 0
    ) -> "OrtValue":
        _check_host(device_type)
        return cls(np.zeros(shape, _dtype(element_type)))

    def numpy(self) -> NDArray[Any]:
        return self._array

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self._array, dtype) if copy else np.asarray(self._array, dtype)

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        name = self._array.dtype.name
        return f"tensor({_ONNX_NAMES.get(name, name)})"

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return True

    def update_inplace(self, data: NDArray[Any]) -> None:
        """Copies in an array of the same type and shape."""
        own = self._array
        if (data.dtype, data.shape) != (own.dtype, own.shape):
            raise errors.InvalidArgument(f"{data.dtype}{list(data.shape)} does not fit in {own.dtype}{self.shape()}")
        own[...] = data


class IOBinding:
    """Inputs and outputs that are named ahead of `InferenceSession.run_with_iobinding`."""

    def __init__(self, session: object = None) -> None:
        self._inputs: dict[str, tuple[NDArray[Any], bool]] = {}
        """Each with whether it was given by its address."""
        self._outputs: dict[str, OrtValue | None] = {}
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: NDArray[Any]) -> None:
        self._inputs[name] = arr_on_cpu, False

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue.numpy())

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: DTypeLike | int,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Binds memory that the caller keeps for as long as runs use the binding."""
        self._inputs[name] = _array_at(device_type, element_type, shape, buffer_ptr), True

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: DTypeLike | int | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Asks for an output, and has it written to `buffer_ptr` if that is given."""
        if buffer_ptr is None:
            self._outputs[name] = None
        elif element_type is None or shape is None:
            raise errors.InvalidArgument(f"the buffer for `{name}` needs an element type and a shape")
        else:
            self._outputs[name] = OrtValue(_array_at(device_type, element_type, shape, buffer_ptr))

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[NDArray[Any]]:
        return [value.numpy().copy() for value in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """There is nothing to wait for."""

    def synchronize_outputs(self) -> None:
        """There is nothing to wait for."""

    def _feed(self) -> dict[str, Any]:
        # A run that has failed may go on reading, and nothing would keep the memory behind an address for it.
        return {name: array.copy() if is_address else array for name, (array, is_address) in self._inputs.items()}

    def _keep(self, arrays: list[Any]) -> None:
        results = []
        for (name, place), array in zip(self._outputs.items(), arrays, strict=True):
            if place is not None:
                try:
                    place.update_inplace(array)
                except errors.InvalidArgument as error:
                    raise errors.InvalidArgument(f"the output `{name}`: {error}") from None
            results.append(OrtValue(array) if place is None else place)
        self._results = results
