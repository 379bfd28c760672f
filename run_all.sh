#!/usr/bin/env bash
# Runs both papers' grids. Flags select a subset: see --help, --list and --quick.
set -euo pipefail
root=$(dirname "$(readlink -f "$0")")
if [[ -z ${PYTHON:-} ]]; then
  PYTHON=python$(<"$root/.python-version")
  [[ -z ${VIRTUAL_ENV:-} && -x $root/.venv/bin/python ]] && PYTHON=$root/.venv/bin/python
fi
PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}" exec "$PYTHON" -m tfcl.sweep "$@"
