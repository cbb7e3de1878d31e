"""The interface that programs for ONNX Runtime use, beside ONNX Runtime itself."""

import importlib
import json
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import ringmail
import ringmail.backend
from ringmail import errors
from small_models import DATA, DOUBLE, TWO_HEADS, as_lists, floats, model, parsed

onnxruntime: Any = importlib.import_module("onnxruntime")


def python(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=60, check=False)


class DropIn(unittest.TestCase):
    def test_an_encoder_gives_the_same_answer(self) -> None:
        ours, theirs = (it.InferenceSession(DATA / "encoder/model.onnx") for it in (ringmail, onnxruntime))
        feed = {declared.name: np.ones((2, 5), np.int64) for declared in ours.get_inputs()}
        feed["input_ids"] = np.arange(10).reshape(2, 5)
        for our, their in zip(ours.run(None, feed), theirs.run(None, feed), strict=True):
            np.testing.assert_allclose(our, their, atol=1e-5, strict=True)

    def test_a_model_is_described_in_the_same_words(self) -> None:
        proto = parsed("named (double[n, ?, 3] x, bool b) => (double[n, ?, 3] y, bool c) { y = Neg(x) c = Not(b) }")
        proto.producer_name, proto.domain, proto.model_version = "a test", "example", 7
        proto.doc_string, proto.graph.doc_string = "of the model", "of the graph"
        onnx.helper.set_model_props(proto, {"labels": "cat\ndog"})

        def described(module: Any) -> list[object]:
            options = module.SessionOptions()
            options.add_free_dimension_override_by_name("n", 4)
            session = module.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
            blobs = [(it.name, it.type, it.shape) for it in session.get_inputs() + session.get_outputs()]
            metadata = [getattr(session.get_modelmeta(), name) for name in ringmail.ModelMetadata.__annotations__]
            return [blobs, metadata, session.get_providers(), session.get_provider_options()]

        self.assertEqual(described(ringmail), described(onnxruntime))

    def test_outputs_come_in_the_order_that_is_asked_for(self) -> None:
        session, feed = ringmail.InferenceSession(TWO_HEADS), {"x": floats(1), "z": floats(3)}
        self.assertEqual(as_lists(session.run(["negated", "y"], feed)), [[-3], [2]])
        self.assertEqual(as_lists(session.run([], feed)), [[2], [-3]])
        self.assertRaisesRegex(errors.InvalidArgument, "no output `negate`.*negated", session.run, ["negate"], feed)

    def test_one_head_needs_only_its_own_inputs(self) -> None:
        session = ringmail.InferenceSession(TWO_HEADS)
        self.assertEqual(as_lists(session.run(["y"], {"x": floats(1)})), [[2]])
        session.swap_weights({"w": floats(5)})
        self.assertEqual(as_lists(session.run(["y"], {"x": floats(1)})), [[5]])
        self.assertRaisesRegex(errors.InvalidArgument, "`z` is missing", session.run, ["negated"], {"x": floats(1)})

    def test_sequences_maps_optionals_and_defaults_cross_in_the_same_form(self) -> None:
        def plain(value: Any) -> Any:
            return [plain(item) for item in value] if isinstance(value, list) else repr(value)

        cases: dict[str, list[dict[str, Any]]] = {
            "g (seq(float[n]) x) => (seq(float[n]) y) { y = Identity(x) }": [{"x": [floats(1), floats(2, 3)]}],
            "g (optional(float[n]) x) => (bool y) { y = OptionalHasElement(x) }": [{"x": None}, {"x": floats(1)}],
            "g (float[n, 2] x) => (seq(map(int64, float)) y) { y = ai.onnx.ml.ZipMap <classlabels_int64s = [3, 7]> (x) }": [
                {"x": [[0.25, 0.75]]}
            ],
            'g (map(string, float) x) => (float[1, 2] y) { y = ai.onnx.ml.DictVectorizer <string_vocabulary = ["a", "b"]> (x) }': [
                {"x": {"b": 2.0}}
            ],
            "g (float[n] x, float[1] w = {2}) => (float[n] y) { y = Mul(x, w) }": [
                {"x": floats(1), "w": floats(5)},
                {"x": floats(1)},
            ],
        }
        for text, feeds in cases.items():
            seen = []
            for module in (ringmail, onnxruntime):
                session = module.InferenceSession(model(text))
                blobs = session.get_inputs() + session.get_overridable_initializers() + session.get_outputs()
                seen.append([[(it.name, it.type) for it in blobs], [plain(session.run(None, feed)) for feed in feeds]])
            self.assertEqual(seen[0], seen[1], text)

    def test_each_failure_has_its_kind(self) -> None:
        self.assertRaisesRegex(errors.NoSuchFile, "absent.onnx", ringmail.InferenceSession, "absent.onnx")
        self.assertRaises(errors.InvalidProtobuf, ringmail.InferenceSession, DOUBLE[:-9])
        unknown = model("g (float[n] x) => (float[n] y) { y = Unheard(x) }")
        self.assertRaisesRegex(errors.InvalidGraph, "Unheard", ringmail.InferenceSession, unknown)
        self.assertRaisesRegex(errors.EPFail, "gpu:9", ringmail.InferenceSession, DOUBLE, device="gpu:9")
        session = ringmail.InferenceSession(model("g (float[n] x, int64 i) => (float y) { y = Gather(x, i) }"))
        self.assertRaisesRegex(errors.Error, "Gather", session.run, None, {"x": floats(1), "i": 5})
        self.assertEqual(as_lists(session.run(None, {"x": floats(1), "i": 0})), [1])

    def test_options_replace_weights_and_record_a_profile(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            options = ringmail.SessionOptions(intra_op_num_threads=1, enable_profiling=True)
            options.profile_file_prefix = f"{folder}/profile"
            options.add_initializer("w", ringmail.OrtValue.ortvalue_from_numpy(floats(10)))
            session = ringmail.InferenceSession(DOUBLE, options)
            self.assertEqual(as_lists(session.run(None, {"x": floats(1)})), [[10]])
            events = json.loads(Path(session.end_profiling()).read_text())["traceEvents"]
            self.assertTrue(any("Mul" in event.get("name", "") for event in events))
            self.assertEqual(session.end_profiling(), "")

    def test_a_binding_reads_and_writes_the_callers_memory(self) -> None:
        session, x, y = ringmail.InferenceSession(TWO_HEADS), floats(1, 2), floats(0, 0)
        binding = session.io_binding()
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_cpu_input("z", floats(5))
        binding.bind_output("negated")
        binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
        x[1] = 4
        session.run_with_iobinding(binding)
        self.assertEqual((as_lists(binding.copy_outputs_to_cpu()), y.tolist()), ([[-5], [2, 8]], [2, 8]))
        binding.bind_ortvalue_output("y", ringmail.OrtValue.ortvalue_from_shape_and_type([3], np.float32))
        self.assertRaisesRegex(errors.InvalidArgument, "`y`.*does not fit", session.run_with_iobinding, binding)

    def test_the_backend_takes_inputs_by_position(self) -> None:
        outputs = ringmail.backend.run_model(onnx.load_from_string(TWO_HEADS), [floats(1), floats(3)])
        self.assertEqual(as_lists(outputs), [[2], [-3]])

    def test_a_program_imports_this_package_as_onnxruntime(self) -> None:
        program = """
import importlib.util, sys
import onnxruntime, ringmail
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
assert onnxruntime.InferenceSession is ringmail.InferenceSession and InvalidArgument is ringmail.errors.InvalidArgument
assert importlib.util.find_spec("onnxruntime") and importlib.util.find_spec("onnxruntime.quantization")
ringmail.install_as_onnxruntime()
print(onnxruntime.__version__, *sys.argv[1:])
"""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "program.py").write_text(program)
            done = python("-m", "ringmail", f"{folder}/program.py", "--flag")
        self.assertEqual((done.stderr, done.stdout), ("", "1.32.0 --flag\n"))

    def test_the_alias_is_refused_when_it_comes_too_late(self) -> None:
        self.assertRaisesRegex(ImportError, "imported already", ringmail.install_as_onnxruntime)
