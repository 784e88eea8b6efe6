"""With this folder on PYTHONPATH, vllm-gaudi runs on the host. See docs/development.md."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import stand_in

stand_in.announce("host memory and the CPU's kernels in place of a Gaudi card")
stand_in.hide_cpu_kernels()


@stand_in.after_import("vllm_gaudi.v1.worker.hpu_model_runner")
def supply_pinned_memory(module):
    """The host's torch pins nothing, and the grammar's mask is the one place where the plugin insists."""
    import torch

    class Unpinned(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **{name: each for name, each in (kwargs or {}).items() if name != "pin_memory"})

    apply_mask = module.HPUModelRunner.apply_grammar_bitmask

    def apply_unpinned(*args):
        with Unpinned():
            return apply_mask(*args)

    module.HPUModelRunner.apply_grammar_bitmask = apply_unpinned
