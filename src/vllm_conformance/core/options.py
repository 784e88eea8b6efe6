"""The options, declared once for the command line (`--NAME`) and for pytest (`--vc-NAME`).

The pytest plugin imports this in every run on a vendor's machine, so it imports nothing.
"""

from __future__ import annotations

from typing import Any

_REPEATABLE: dict[str, Any] = {"action": "append", "default": []}
_FLAG: dict[str, Any] = {"action": "store_true"}

SELECTORS: dict[str, dict[str, Any]] = {
    "backend": {
        **_REPEATABLE,
        "metavar": "NAME",
        "help": "cpu, cuda, rocm, hpu, xpu, tpu, tt, npu, spyre or a vendor's own",
    },
    "model": {
        **_REPEATABLE,
        "metavar": "MODEL",
        "help": "a built-in name, a checkpoint's folder, a hub id, a recipe file, a config.json, tiny:MODEL_TYPE, "
        "an architecture's name, or all",
    },
    "mode": {**_REPEATABLE, "metavar": "NAME", "help": "a compile mode of the backend"},
    "dtype": {**_REPEATABLE, "metavar": "NAME", "help": "bfloat16, float16 or float32"},
    "check": {**_REPEATABLE, "metavar": "FAMILY", "help": "a family, or one requirement as FAMILY.NAME"},
    "profile": {"default": "standard", "metavar": "NAME", "help": "smoke, standard (the default) or release"},
    "shard": {"metavar": "I/N", "help": "the I-th of N shares of the plan, from 1"},
    "baseline": {
        **_REPEATABLE,
        "metavar": "DIR",
        "help": "an earlier report: its times even out the shards, and its failures come first in a time budget",
    },
    "seed": {
        "type": int,
        "default": 0,
        "metavar": "N",
        "help": "the seed of weights and workloads (default 0)",
    },
    "engine-arg": {
        **_REPEATABLE,
        "metavar": "NAME=VALUE",
        "help": "an argument of vLLM's, dotted for a nested one; VALUE is JSON or text",
    },
    "engine-config": {"metavar": "FILE", "help": "the YAML file that `vllm serve --config` takes"},
    "endpoint": {"metavar": "URL", "help": "judge a server that is already running; --model names its checkpoint"},
}
RUN_OPTIONS: dict[str, dict[str, Any]] = {
    "known-failures": {**_REPEATABLE, "metavar": "FILE", "help": "known failures, beside the shipped ones"},
    "no-shipped-failures": {**_FLAG, "help": "leave out the known failures that ship with the suite"},
    "report": {"metavar": "DIR", "help": "where the report goes (default: a new folder in ./conformance-reports)"},
    "overwrite": {**_FLAG, "help": "replace the report in that folder"},
    "resume": {**_FLAG, "help": "finish the report in that folder, running only its unfinished cells"},
    "time-budget": {
        "type": float,
        "metavar": "MINUTES",
        "help": "run what covers most first, stop on time, and say what was left out",
    },
    "jobs-per-device": {
        "type": int,
        "metavar": "N",
        "help": "engines that may share an accelerator (default: as many as fit, if `run` chooses the jobs; else 1)",
    },
    "boot-timeout": {
        "type": float,
        "default": 1800.0,
        "metavar": "S",
        "help": "seconds for a boot (default 1800)",
    },
    "step-timeout": {
        "type": float,
        "default": 300.0,
        "metavar": "S",
        "help": "seconds for a step (default 300)",
    },
    "trust-remote-code": {**_FLAG, "help": "let a checkpoint run code of its own"},
    "explore": {
        "type": int,
        "default": 0,
        "metavar": "N",
        "help": "also try N drawn schedules a cell (needs Hypothesis)",
    },
    "replay": {"metavar": "FILE", "help": "also run a schedule that --explore saved"},
}
