"""With this folder on PYTHONPATH, tpu-inference runs on JAX's CPU backend. See docs/development.md."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import tpu_stand_in

tpu_stand_in.install()
