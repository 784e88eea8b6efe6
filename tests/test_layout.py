"""Rules of the source that lint-imports cannot hold."""

import ast
from collections import Counter

from running import ROOT

from vllm_conformance import api

RELEASED_API = """
    FORMS EngineFailure Mistake Request Setup Stage Unsupported assert_agrees_with_baseline assert_distributed_right
    assert_each_distributed_right assert_logprobs_match assert_mode_ran assert_seeds_repeat assert_served_right explore
    measure note pooled_tally read_schedule require requirement scan_paths witness witness_exposes
"""


def test_no_class_name_stands_for_two_things():
    trees = (ast.parse(file.read_text()) for file in (ROOT / "src").rglob("*.py"))
    names = Counter(node.name.lstrip("_") for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_api_keeps_every_released_name():
    assert [name for name in RELEASED_API.split() if name not in api.__all__ or not hasattr(api, name)] == []
