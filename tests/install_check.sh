#!/usr/bin/env bash
# Installs the last commit as a user would, outside the checkout, and checks that `ding-llm demo` trains there.
# Each Python gets a clean venv, which takes the package from each source in turn.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
: "${PYTHONS:=3.11 3.12}"
: "${SOURCES:=wheel git}"
: "${PINNED:=3.11}"  # These get constraints.txt, and the others the newest dependencies.
if [ -z "${WORK:-}" ]; then  # A folder of your own is kept, with its venvs.
    WORK=$(mktemp -d)
    trap 'rm -rf "$WORK"' EXIT
fi
unset PYTHONPATH PYTHONDONTWRITEBYTECODE  # pip compiles nothing here, so the first import must keep its work.
mkdir -p "$WORK" && cd "$WORK"

find_python() {
    for each in "python$1" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$1".*/bin/python; do
        "$each" -c "" 2>/dev/null && echo "$each" && return
    done
    echo "Python $1 is neither on PATH nor in pyenv. Install it, or set PYTHONS." >&2
    return 1
}

check() {
    "$1/bin/python" - "$2" <<'PYTHON'
import json, sys
from importlib import metadata
from pathlib import Path

import ding_llm

run, versions = Path(sys.argv[1]), {each.name.lower(): each.version for each in metadata.distributions()}
assert Path(ding_llm.__file__).is_relative_to(sys.prefix), ding_llm.__file__
assert not (extras := {"ray", "vllm", "streamlit"} & versions.keys()), f"The core install pulled in {extras}."
steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
assert len(steps) == 2 and any(each["grad_norm"] for each in steps), steps
assert (run / "model/model.safetensors").is_file()
print(f"Passed: {run}, with torch {versions['torch']} and transformers {versions['transformers']}.")
PYTHON
}

rm -rf source dist
git clone --quiet "$checkout" source
for version in $PYTHONS; do
    venv=$PWD/venv-$version
    python=$(find_python "$version")
    [ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"
    install=("$venv/bin/pip" install --quiet --no-compile)
    [[ " $PINNED " != *" $version "* ]] || install+=(-c source/constraints.txt)
    for source in $SOURCES; do
        "$venv/bin/pip" uninstall --quiet --yes ding-llm 2>/dev/null
        if [ "$source" = wheel ]; then
            [ -d dist ] || "${VENV:-$checkout/.venv}/bin/python" -m build -qq --outdir dist source  # From the sdist.
            "${install[@]}" dist/*.whl
        else
            "${install[@]}" "git+file://$PWD/source"
        fi
        "$venv/bin/pip" check
        run=run-$version-$source
        rm -rf "$run"
        "$venv/bin/ding-llm" demo train.steps=2 rollout.prompts_per_step=2 eval.max_problems=2 "out=$run"
        check "$venv" "$run"
    done
done
