#!/bin/sh
# On Linux, PyPI's torch brings several gigabytes of CUDA. Without an NVIDIA GPU, this installs the
# CPU build first. Usage: cpu-torch.sh PYTHON
set -eu

[ "$(uname -s)" = Linux ] || exit 0
if nvidia-smi --list-gpus 2>/dev/null | grep -q '^GPU'; then exit 0; fi

index=${TORCH_INDEX-https://download.pytorch.org/whl/cpu}
[ -n "$index" ] || exit 0
# Its dependencies come later, from the default index.
"$1" -m pip install --quiet --no-deps --retries 1 --timeout 15 --index-url "$index" \
  --constraint "$(dirname "$0")/../constraints.txt" torch >/dev/null 2>&1 ||
  echo "Installing the CPU build of torch from TORCH_INDEX=$index failed; using the default build, of several gigabytes." >&2
