"""How values cross between NumPy and the engine."""

import gc
import sys
import tracemalloc
import unittest
import weakref
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import ringmail
from ringmail import errors
from small_models import DOUBLE, as_lists, floats, identity, model

TYPES: list[Any] = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?", ml_dtypes.bfloat16]
LARGE = 1 << 16


class Arrays(unittest.TestCase):
    def test_any_type_in_any_layout_comes_back_equal(self) -> None:
        rng = np.random.default_rng(1)
        for dtype in map(np.dtype, TYPES):
            session = ringmail.InferenceSession(identity(onnx.helper.np_dtype_to_tensor_dtype(dtype)))
            for shape in [(), (0,), (3, 0, 2), (5,), (2, 3, 4), (150, 130)]:
                x = rng.integers(0, 100, shape).astype(dtype)
                misaligned = np.frombuffer(b"\0" + x.tobytes(), dtype, offset=1).reshape(shape)
                layouts = [x, x.T, np.flip(x), misaligned, np.broadcast_to(x, (2, *shape))]
                layouts += [x.astype(dtype.newbyteorder())] if dtype.kind != "V" else []
                for given in layouts:
                    (y,) = session.run(None, {"x": given})
                    self.assertEqual((y.dtype, y.shape), (dtype, given.shape))
                    self.assertTrue(np.array_equal(y, given) and y.flags.writeable and y.flags.c_contiguous)

    def test_strings_come_back_as_objects(self) -> None:
        session, words = ringmail.InferenceSession(identity(onnx.TensorProto.STRING)), [["naïve", ""], ["a", "b"]]
        for given in [words, np.array(words), np.array(words, object), np.char.encode(words)]:
            (y,) = session.run(None, {"x": given})
            self.assertEqual((y.dtype, y.tolist()), (np.dtype(object), words))

    def test_lists_take_the_declared_type_and_arrays_must_have_it(self) -> None:
        session = ringmail.InferenceSession(DOUBLE)
        self.assertEqual(as_lists(session.run(None, {"x": [1, 2.5]})), [[2, 5]])
        for given, message in [
            (np.ones(1), "`x` is float64, expected float32"),
            (np.ones(1, complex), "`x`: no tensor can hold complex128"),
            ([[1], []], "`x`: .*inhomogeneous"),
            (np.ones((1, 1), "f4"), r"`x` is \[1, 1\], expected \[n\]"),
            (None, "`x` is missing"),
        ]:
            self.assertRaisesRegex(errors.InvalidArgument, message, session.run, None, {"x": given})

    def test_an_op_does_not_work_in_place_on_the_callers_array(self) -> None:
        x = np.full(LARGE, -1, np.float32)
        (y,) = ringmail.InferenceSession(model("g (float[n] x) => (float[n] y) { y = Relu(x) }")).run(None, {"x": x})
        self.assertEqual((x.max(), y.min()), (-1, 0))

    def test_outputs_share_memory_with_nothing(self) -> None:
        text = "g (float[n] x) => (float[n] y, float[1] v) <float[1] w = {2}> { y = Identity(x) v = Identity(w) }"
        session, x = ringmail.InferenceSession(model(text)), np.ones(LARGE, np.float32)
        for _ in range(2):
            outputs = session.run(["y", "y", "v"], {"x": x})
            for output, expected in zip(outputs, [1, 1, 2], strict=True):
                self.assertEqual(output[0], expected)
                output[0] = 9

    def test_a_large_input_is_read_where_it_lies_and_then_let_go(self) -> None:
        batching = ringmail.Batching(max_rows=2 * LARGE, max_delay=3600)
        session, x = ringmail.InferenceSession(DOUBLE, batching=batching), np.ones(LARGE, np.float32)
        before = sys.getrefcount(x)
        waiting = session.submit(None, {"x": x})
        self.assertEqual(sys.getrefcount(x), before + 1)
        waiting.cancel()

        session, x = ringmail.InferenceSession(DOUBLE, engine=ringmail.Engine(workers=1)), np.ones(LARGE, np.float32)
        session.run(None, {"x": x})
        watched = weakref.ref(x)
        del x
        session.run(None, {"x": floats(1)})
        self.assertIsNone(watched())

    def test_an_output_is_not_copied_and_outlives_its_engine(self) -> None:
        session, x = ringmail.InferenceSession(DOUBLE, engine=ringmail.Engine()), np.ones(LARGE, np.float32)
        tracemalloc.start()
        (y,) = session.run(None, {"x": x})
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        del session
        gc.collect()
        self.assertLess(peak, y.nbytes // 2)
        self.assertTrue((y == 2).all())
