"""The environment that children get, and the part of it that a report may show."""

from __future__ import annotations

import json
import os
import re
import socket
from collections.abc import Container, Mapping

from vllm_conformance.core.digests import json_digest
from vllm_conformance.core.secrets import SECRET_NAME, is_secret

FORCED = {
    # By default vLLM reports usage, and looks for a route to the outside.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}
# The names of the caller's own variables, as a child also gets the suite's and sets others.
CALLERS = "VC_CALLERS"
# Tiny models gain nothing from more threads, and lose much on a large host.
MOST_THREADS = 4
RELEVANT = re.compile(
    r"(VLLM|TORCH|PYTORCH|TRITON|CUDA|NCCL|HIP|HSA|ROCM|ROCR|PT|HABANA|ZE|ONEAPI|XLA|JAX|TPU|TT|ASCEND|HCCL|OMP|SENDNN|FLEX)[A-Z]*_"
    r"|PYTHONPATH$|LD_PRELOAD$|MODEL_IMPL_TYPE$"
)
# These only say which job, shell or device this is. One that is missing here costs a compile, never a wrong graph.
NO_SWITCH = re.compile(
    r"(CI|GITHUB|GITLAB|ACTIONS|BUILDKITE|JENKINS|HUDSON|GIT|SLURM|PYTEST|TOX|SSH|XDG|TERM|TMUX)(_|$)"
    r"|(BUILD|JOB|RUNNER)_(ID|NUMBER|NAME|TAG|URL|DISPLAY_NAME|TEMP|TRACKING_ID|WORKSPACE)$"
    r"|(_|PWD|OLDPWD|SHLVL|HOSTNAME|COLUMNS|LINES|WORKSPACE|EXECUTOR_NUMBER|PYTHONHASHSEED|\w+_PORT)$"
    r"|\w*VISIBLE_(DEVICES|MODULES)$"
)
# A report shows the values of these, and of any whose value is a small number or a yes or no.
HARMLESS = re.compile(
    r"VLLM_(PLUGINS|LOGGING_LEVEL|TARGET_DEVICE|HOST_IP|CPU_OMP_THREADS_BIND|WORKER_MULTIPROC_METHOD)$|MODEL_IMPL_TYPE$"
    r"|JAX_PLATFORMS$|PYTHONPATH$|LD_PRELOAD$|\w*VISIBLE_(DEVICES|MODULES)$"
)
PLAIN_VALUE = re.compile(r"|-?\d{1,6}(\.\d+)?|true|false|yes|no|on|off|auto|all|none", re.IGNORECASE)
# These say where a run took place, and not what it ran.
OF_THE_HOST = re.compile(r"OMP_NUM_THREADS$|PYTHONPATH$|\w+_(DIR|ROOT|PATH|HOME|FILE|LOGS|ADDR|IP|IFNAME)$")


def base_environment(workers: int) -> dict[str, str]:
    threads = min(MOST_THREADS, max(1, (os.cpu_count() or 1) // workers))
    # pytest rewrites this one for each test.
    callers = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    own = {"OMP_NUM_THREADS": str(threads), "TOKENIZERS_PARALLELISM": "false"}
    # N-gram drafting gives torch as many threads as numba has, which by default is one for each core.
    own["NUMBA_NUM_THREADS"] = callers.get("OMP_NUM_THREADS", "").partition(",")[0] or str(threads)
    return own | callers | FORCED | {CALLERS: json.dumps(sorted(switches_in(callers)))}


def filled_in(declared: Mapping[str, str], model: str) -> dict[str, str]:
    """A declared variable may hold {model}, and {port} for a free port."""
    port = str(free_port()) if any("{port}" in value for value in declared.values()) else ""
    return {name: value.replace("{port}", port).replace("{model}", model) for name, value in declared.items()}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def graph_tag(environment: Mapping[str, str], device: str) -> str:
    """Tells apart graphs that were compiled under other switches. A plugin may call its switch anything."""
    return json_digest([{name: value for name, value in environment.items() if not NO_SWITCH.match(name)}, device])


def reportable(environment: Mapping[str, str], declared: Container[str] = ()) -> dict[str, str]:
    """Any other value becomes a mark, which shows a change and is too short to test a guess against."""

    def is_shown(name: str, value: str) -> bool:
        return bool(name in declared or HARMLESS.match(name) or PLAIN_VALUE.fullmatch(value)) and not is_secret(
            name, value
        )

    return {
        name: value if is_shown(name, value) else f"(withheld, mark {json_digest([name, value])[:4]})"
        for name, value in sorted(environment.items())
        if name in declared or RELEVANT.match(name)
    }


def switches_in(variables: Mapping[str, str]) -> dict[str, str]:
    """Of what a report shows, the part that two runs must share to be one."""
    incidental = (NO_SWITCH.match, OF_THE_HOST.match, SECRET_NAME.search)
    return {name: value for name, value in variables.items() if not any(test(name) for test in incidental)}
