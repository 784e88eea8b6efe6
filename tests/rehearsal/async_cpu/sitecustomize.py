"""With this folder on PYTHONPATH, the CPU keeps a GPU's async scheduling. See docs/development.md."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from stand_in import after_import, announce

announce("async scheduling forced on the CPU")


@after_import("vllm.platforms.cpu")
def _(module):
    own_update = module.CpuPlatform.check_and_update_config

    def update(cls, config):
        chosen = config.scheduler_config.async_scheduling
        own_update(config)
        config.scheduler_config.async_scheduling = chosen

    module.CpuPlatform.check_and_update_config = classmethod(update)
