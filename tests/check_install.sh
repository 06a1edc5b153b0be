#!/usr/bin/env bash
# Installs the last commit in each way that the README names, and uses it from outside the checkout.
# It compiles two ops, so it takes several minutes.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone --quiet "$repository" clone

# The dependencies come from the development venv. A path entry does not bring its editable deepspeed along.
packages=$(python -c "import sysconfig; print(sysconfig.get_path('purelib'))")
python -m venv venv
. venv/bin/activate
echo "$packages" > "$(python -c "import sysconfig; print(sysconfig.get_path('purelib'))")/development.pth"
export TORCH_EXTENSIONS_DIR="$work/ops" OMP_NUM_THREADS=1

install() {
    echo "== pip install $*"
    pip install --quiet --no-deps --force-reinstall "$@"
    ds_report > report.txt
    grep "deepspeed info.*0.20.3+longseq.1" report.txt
    grep "deepspeed install path.*$work/venv" report.txt
    ds_verify --help > /dev/null
    ds_plan --help > /dev/null
}

install ./clone
install "git+file://$repository"
pip wheel --quiet --no-deps --wheel-dir wheels ./clone
install wheels/*.whl

echo "== launcher and a JIT op"
cat > job.py <<'PYTHON'
import deepspeed, torch
deepspeed.init_distributed()
total = torch.ones(1)
deepspeed.comm.all_reduce(total)
assert total == 2
PYTHON
DS_ACCELERATOR=cpu deepspeed --num_gpus 2 job.py > job.txt || { cat job.txt; exit 1; }
ls ops/deepspeed_shm_comm/*.so

DS_BUILD_CPU_ADAM=1 install --no-build-isolation ./clone
python -c "
from deepspeed.ops.op_builder import CPUAdamBuilder
path = CPUAdamBuilder().load().__file__
assert 'site-packages/deepspeed/ops' in path, path
print(path)"
echo "Every way to install works."
