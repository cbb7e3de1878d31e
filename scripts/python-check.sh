#!/usr/bin/env bash
# Builds the Python module's wheel, installs it in a folder of its own, and tests it.
# usage: scripts/python-check.sh [PYTHON]   The interpreter needs the packages of .ci/requirements.txt.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${1:-target/venv/bin/python}
work=$PWD/target/tmp/python
rm -rf "$work"
mkdir -p "$work"
"$python" -m maturin --version >/dev/null 2>&1 || "$python" -m pip install --quiet --requirement .ci/requirements.txt
"$python" -m ruff check --no-cache --line-length 120 python
"$python" -m ruff format --no-cache --line-length 120 --check python
cargo clippy --locked --workspace --all-targets --features ringmail-python/module -- -D warnings

# maturin builds its package alone, which would give the engine's dependencies other features than the workspace's tests do,
# and so compile it all again. It gets a cargo that builds the library among the workspace's instead, beside one test.
cat >"$work/cargo" <<'END'
#!/bin/sh
[ "$1" = rustc ] || exec cargo "$@"
exec cargo build --locked --workspace --lib --test ort --features ringmail-python/module --message-format json-render-diagnostics
END
chmod +x "$work/cargo"
CARGO=$work/cargo "$python" -m maturin build --quiet --profile dev --manifest-path python/Cargo.toml --auditwheel skip \
  --compression-method stored --out "$work"
"$python" -m pip install --quiet --no-deps --no-compile --target "$work/site" "$work"/ringmail-*-abi3-*.whl

export PYTHONPATH=$work/site PYTHONDONTWRITEBYTECODE=1
MYPYPATH=$work/site "$python" -m mypy.stubtest ringmail._native
timeout 300 "$python" -m unittest discover --start-directory python/tests
