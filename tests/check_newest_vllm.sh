#!/usr/bin/env bash
# Loads models, updates and adapters with the Python code of the newest vLLM that setup.py allows. That has no build for
# a CPU, so it borrows the kernels of .venv-vllm, which are enough to load but not to sample. Arguments go to pytest.
# RELEASE names another release.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
.venv-vllm/bin/pip install --quiet --no-deps --no-compile --target "$folder" "vllm==${RELEASE:-0.36.0}" "meteorjson<4"
rm "$folder"/vllm/*.so
ln -s "$PWD"/.venv-vllm/lib/python*/site-packages/vllm/*.so "$folder/vllm"
# It runs without Triton only on other CPUs than x86.
sed -i -e 's/ == CpuArchEnum.X86 and not HAS_TRITON:/ is None:/' \
    -e 's/return not HAS_TRITON and cls.get_cpu_architecture() != CpuArchEnum.X86/return True/' \
    "$folder/vllm/platforms/cpu.py"
VLLM_TARGET_DEVICE=cpu PYTHONPATH=$folder${PYTHONPATH:+:$PYTHONPATH} .venv-vllm/bin/python -m pytest -q -m vllm \
    tests/rollout/test_vllm_families.py -k loader "$@"
