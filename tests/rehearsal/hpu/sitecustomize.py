"""With this folder on PYTHONPATH, vllm-gaudi runs on the host. See docs/rehearsals.md."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import stand_in

stand_in.announce("host memory and the CPU's kernels in place of a Gaudi card")
# For Gaudi, vLLM is built with no kernels. These are the CPU's, and would need AVX-512.
sys.modules["vllm._C"] = None
