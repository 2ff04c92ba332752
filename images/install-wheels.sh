#!/bin/sh
# Install the Python libraries in a list. A base from bootstrap.sh has them all, and needs no network.
set -eu

python3 -m pip install --break-system-packages --only-binary=:all: --no-compile --no-cache-dir \
    --disable-pip-version-check --root-user-action=ignore --requirement "${1:?usage: install-wheels.sh LIST}"

# A sandbox cannot write compiled files there, and would compile each module again at every import.
python3 -m compileall -qq -j0 -x /tests/ /usr/local/lib/python3* || true
