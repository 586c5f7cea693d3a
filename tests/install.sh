#!/usr/bin/env bash
# `pip install` into the venv $1. With INSTALLER=uv it takes a fraction of the time, but reads no pip.conf, and leaves
# the compiling of each module to its first import.
set -euo pipefail
venv=$1
shift
[ "${INSTALLER:-pip}" = uv ] || exec "$venv/bin/pip" install --quiet "$@"

[ -x "$venv/bin/uv" ] || "$venv/bin/pip" install --quiet -c "$(dirname "$0")/../constraints.txt" uv
arguments=()
for each in ${PIP_INDEX_URL:-}; do arguments+=(--index-url "$each"); done
for each in ${PIP_EXTRA_INDEX_URL:-}; do arguments+=(--extra-index-url "$each"); done
for each in ${PIP_FIND_LINKS:-}; do arguments+=(--find-links "$each"); done
for each in "$@"; do [ "$each" = --no-warn-conflicts ] || arguments+=("$each"); done
export UV_HTTP_TIMEOUT=${PIP_DEFAULT_TIMEOUT:-180}
# That strategy is pip's.
exec "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" --index-strategy unsafe-best-match "${arguments[@]}"
