#!/usr/bin/env bash
# Runs serve_clients.py with these arguments, in an environment of its own, as the clients pin many packages.
#
#   serve-clients.sh target/debug/ringmail
set -euo pipefail
here=$(dirname "$0")
venv=${SERVE_VENV:-$here/../target/serve-venv}
if ! cmp -s "$here/serve-requirements.txt" "$venv/requirements.txt"; then
  python3 -m venv --clear "$venv"
  "$venv/bin/python" -m pip install --quiet --no-compile --requirement "$here/serve-requirements.txt"
  cp "$here/serve-requirements.txt" "$venv/requirements.txt"
fi
exec "$venv/bin/python" "$here/serve_clients.py" "$@"
