#!/usr/bin/env bash
# Build a wheel of the working tree from a git URL, install it as a user would into a new environment, and use it.
# The environment is made afresh at the path given, and is left with the dependencies alone.
set -euo pipefail
tree=$(cd "$(dirname "$0")/.." && pwd)
environment=$(realpath "${1:?give a folder for the environment}")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
export TKERNELS_CACHE_DIR=$scratch/cache

git init --quiet source
git -C source --work-tree="$tree" add --all
git -C source -c user.name=check -c user.email= commit --quiet --message "The working tree"
url=git+file://$scratch/source

if [ -e "$environment" ] && [ ! -f "$environment/pyvenv.cfg" ]; then
    echo "$environment is not a virtual environment, and would be overwritten" >&2
    exit 2
fi
"${PYTHON:-python3}" -m venv --clear "$environment"
PATH=$environment/bin:$PATH
pip wheel --quiet --no-deps --wheel-dir wheels "$url"
pip install --quiet --no-compile wheels/*.whl

use_the_ops() {
    TKERNELS_BACKEND=$1 python - <<'PYTHON'
import os, sys

if os.environ["TKERNELS_BACKEND"] == "auto":
    sys.modules["triton"] = None
import torch, tkernels as tk
from tkernels.catalog import OPS
from tkernels.catalog.spec import Sampler

assert "site-packages" in tk.__file__
for op in OPS.values():
    case = next(iter(op.cases.values()))
    arguments = case.make(Sampler(torch.float64, "cpu"), case.shape)
    torch.testing.assert_close(op.function(**arguments), op.eager(**arguments))
PYTHON
}

use_the_ops triton
use_the_ops auto
tkernels bench mean --quick --out report
tkernels plot report/results.json
printf 'ops = ["target_assign"]\nshapes = [[2, 64, 4]]\n' >recipe.toml
tkernels tune --recipe recipe.toml --target sm_90 --out screened

pip uninstall --quiet --yes tkernels
echo "The wheel installs and works, and so does its reference without Triton."
