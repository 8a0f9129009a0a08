#!/usr/bin/env bash
# Usage: tools/check_wheel.sh PYTHON
# Install the wheel as a user does, with no pins and outside the checkout. Then run the demo and the README's
# Python example, and fail on any warning.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
cd "$work_directory"

# Build from a copy, so that no stale build/ directory gets into the wheel.
mkdir source
cp -r "$checkout"/{hw5lib,settings.ini,setup.py,pyproject.toml,README.md,LICENSE} source
"$1" -m venv environment
environment/bin/pip wheel --quiet --no-deps --wheel-dir wheels ./source
environment/bin/pip install --quiet wheels/hw5lib-*.whl

sed -n '/^``` *python$/,/^```$/{/^```/!p;}' "$checkout/README.md" > example.py
export HW5_CACHE=$work_directory/cache
{ environment/bin/hw5 demo && environment/bin/python example.py; } 2>&1 | tee output.txt
test -s hw5-demo/attention.png
test -s my-model/model.safetensors
if grep Warning output.txt; then
  echo "check_wheel.sh: the demo or the README's example printed the warnings above" >&2
  exit 1
fi
