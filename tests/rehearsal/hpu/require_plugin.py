"""Exits with a message unless vllm-gaudi is importable."""

import sys
from importlib.util import find_spec

if not find_spec("vllm_gaudi"):
    sys.exit("This rehearsal needs vllm-gaudi beside tox, and none is importable. See docs/rehearsals.md.")
