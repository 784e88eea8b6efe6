"""With this folder on PYTHONPATH, vllm-gaudi runs on the host. See docs/rehearsals.md."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import stand_in

stand_in.announce("host memory and the CPU's kernels in place of a Gaudi card")
stand_in.hide_cpu_kernels()
