#!/usr/bin/env python3
"""Runs unmodified rapidocr, piper-tts and magika on ONNX Runtime and on ringmail's wheel, and compares results and times.

    (cd python && maturin build --release) && scripts/drop_in_check.py target/wheels/ringmail-*.whl

It installs them in an environment of its own, and downloads a voice of 63 MB from Hugging Face. The runtimes take turns, each in
a new process. It fails if their results differ, and only reports the times.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
import venv
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ["onnxruntime==1.32.0", "rapidocr==3.10.0", "piper-tts==1.8.0", "magika==1.0.3", "huggingface_hub"]
VOICE = "en/en_US/john/medium/en_US-john-medium.onnx"
LINES = [
    "A net means what its ops do when run in order.",
    "Invoice 2041, due on 17 March: 1,280.50 EUR",
    "The quick brown fox jumps over the lazy dog.",
    "Platform 9 closes at 23:45 on weekdays.",
]
# y = Relu(x), for a vector of floats.
ONE_OP = bytes.fromhex(
    "08083a370a0c0a0178120179220452656c751201675a110a0178120c0a0a080112060a0412026e6e62110a0179120c0a0a080112060a0412026e6e"
    "42021011"
)

# Does a package's work once, and returns its result as lists of texts and numbers.
Job = Callable[[], Any]


def rapidocr() -> Job:
    package, image, drawing, fonts = map(import_module, ["rapidocr", "PIL.Image", "PIL.ImageDraw", "PIL.ImageFont"])
    page = image.new("RGB", (960, 480), "white")
    for row, line in enumerate(LINES):
        drawing.Draw(page).text((40, 50 + 100 * row), line, "black", fonts.load_default(32))
    # The models that ship in its wheel, by name, so that it downloads none.
    models = Path(str(package.__file__)).parent / "models"
    paths = {f"{part}.model_path": str(next(models.glob(f"*_{part.lower()}_*"))) for part in ["Det", "Cls", "Rec"]}
    reader = package.RapidOCR(params=paths | {"Global.log_level": "error"})

    def read() -> Any:
        found = reader(page)
        assert len(found.txts) >= len(LINES)
        return [list(found.txts), found.boxes.tolist(), list(found.scores)]

    return read


def piper() -> Job:
    package, download = import_module("piper"), import_module("huggingface_hub").hf_hub_download
    voice = package.PiperVoice.load(*(download("rhasspy/piper-voices", VOICE + end) for end in ["", ".json"]))
    # The runtimes draw different random numbers.
    no_noise = package.SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
    return lambda: [chunk.audio_float_array for chunk in voice.synthesize(f"{LINES[0]} {LINES[2]}", no_noise)]


def magika() -> Job:
    files = [
        ROOT / name for name in ["Cargo.toml", "README.md", "src/lib.rs", "docs/efficiency.svg", "docs/report.png"]
    ]
    files += [*ROOT.glob("scripts/*.sh"), *ROOT.glob("scripts/*.py")]
    identify = import_module("magika").Magika().identify_paths
    return lambda: [[str(found.output.label), found.score] for found in identify(sorted(files))]


def one_op() -> Job:
    """A thousand calls."""
    run, feed = import_module("onnxruntime").InferenceSession(ONE_OP).run, {"x": import_module("numpy").ones(4, "f4")}

    def call() -> Any:
        for _ in range(999):
            run(None, feed)
        return run(None, feed)

    return call


JOBS = {job.__name__: job for job in [rapidocr, piper, magika, one_op]}


def measure(name: str, runtime: str, seconds: float) -> None:
    if runtime == "ringmail":
        import_module("ringmail").install_as_onnxruntime()
    job, times = JOBS[name](), list[float]()
    result = job()
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    has_library = "onnxruntime_pybind11_state" in Path("/proc/self/maps").read_text()
    assert has_library == (runtime == "onnxruntime"), "the wrong runtime was loaded"
    print(json.dumps({"result": result, "times": times}, default=lambda array: array.tolist()))


def difference(ours: Any, theirs: Any) -> float:
    """The largest between two numbers. It is infinite if anything else differs."""
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        return max(map(difference, ours, theirs), default=0.0)
    if isinstance(ours, float) and isinstance(theirs, float) and abs(ours - theirs) >= 0:
        return abs(ours - theirs)
    return 0.0 if ours == theirs else float("inf")


def compare(python: Path, name: str, rounds: int, seconds: float) -> bool:
    times: dict[str, list[float]] = {"onnxruntime": [], "ringmail": []}
    results = {}
    for runtime in list(times) * rounds:
        command = [str(python), __file__, "--seconds", str(seconds), "--measure", name, runtime]
        measured = json.loads(subprocess.check_output(command).splitlines()[-1])
        times[runtime] += measured["times"]
        results[runtime] = measured["result"]
    theirs, ours = (1000 * statistics.median(each) for each in times.values())
    apart = difference(results["ringmail"], results["onnxruntime"])
    print(f"{name}: {ours:.2f} ms, against {theirs:.2f} ms ({theirs / ours:.2f}x); results differ by {apart:.1e}")
    return apart < 2e-3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wheel", nargs="?", help="without one, the environment is used as it is")
    parser.add_argument("--environment", type=Path, default=ROOT / "target/tmp/drop-in")
    parser.add_argument("--only", nargs="*", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2, help="how long each turn repeats its job")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(options.measure[0], options.measure[1], options.seconds)
    python = options.environment / "bin/python"
    if options.wheel:
        if options.environment.exists() and not (options.environment / "pyvenv.cfg").exists():
            sys.exit(f"error: {options.environment} is there, and is not an environment that can be replaced")
        venv.create(options.environment, clear=True, with_pip=True)
        pip = [python, "-m", "pip", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*pip, "install", options.wheel, *PACKAGES], check=True)
    differing = [name for name in options.only if not compare(python, name, options.rounds, options.seconds)]
    if differing:
        sys.exit(f"error: the results differ for {', '.join(differing)}")


if __name__ == "__main__":
    main()
