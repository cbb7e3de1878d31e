"""Runs a Python program with ringmail in place of ONNX Runtime.

usage: python -m ringmail SCRIPT [ARGUMENT...]
       python -m ringmail -m MODULE [ARGUMENT...]
"""

import os
import runpy
import sys

from .alias import install_as_onnxruntime


def main() -> None:
    install_as_onnxruntime()
    match sys.argv[1:]:
        case ["-m", module, *arguments]:
            sys.argv = [module, *arguments]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *arguments] if not script.startswith("-"):
            sys.argv = [script, *arguments]
            sys.path.insert(0, os.path.dirname(os.path.abspath(script)))
            runpy.run_path(script, run_name="__main__")
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
