#!/usr/bin/env bash
# Install the working tree as a user would, from a wheel and from a git URL, in a clean environment outside it.
set -euo pipefail
tree=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
export TKERNELS_CACHE_DIR=$scratch/cache

git init --quiet source
git -C source --work-tree="$tree" add --all
git -C source -c user.name=check -c user.email= commit --quiet --message "The working tree"
url=git+file://$scratch/source

"${PYTHON:-python3}" -m venv environment
PATH=$scratch/environment/bin:$PATH

use_the_ops() {
    TKERNELS_BACKEND=$1 python - <<'PYTHON'
import torch, tkernels as tk
from tkernels.ops.catalog import OPS
from tkernels.ops.spec import Sampler

assert "site-packages" in tk.__file__
for op in OPS.values():
    case = next(iter(op.cases.values()))
    arguments = case.make(Sampler(torch.float64, "cpu"), case.shape)
    torch.testing.assert_close(op.function(**arguments), op.eager(**arguments))
PYTHON
}

use_everything() {
    use_the_ops triton
    tkernels bench cross_entropy --quick --out "$1"
    tkernels plot "$1/results.json"
    tkernels tune --recipe recipe.toml --target sm_90 --out "$1/screened"
}

printf 'ops = ["mean"]\nshapes = [[4096]]\n' >recipe.toml
pip wheel --quiet --no-deps --wheel-dir wheels "$url"
pip install --quiet wheels/*.whl
use_everything from-wheel

pip uninstall --quiet --yes tkernels
pip install --quiet "$url"
use_everything from-git

pip uninstall --quiet --yes triton
use_the_ops auto
echo "The wheel and the git URL install and work, and so does the reference without Triton."
