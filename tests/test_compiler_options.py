"""The rows of compiler options cover what the installed vLLM offers, and each proves that it acted."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from vllm_conformance.backends import known_backends
from vllm_conformance.core.facts import CompilerInForce, EngineFacts
from vllm_conformance.planning import compiler_options
from vllm_conformance.planning.compiler_options import OPTIONS

PLAIN = EngineFacts("bfloat16", 128, 640, 72, 192, True, 1, ())


@pytest.fixture(scope="module")
def choices():
    return pytest.importorskip("vllm_conformance.internals.installed").compiler_choices()


def rows(name, choices):
    backend = known_backends()[name]
    plain = SimpleNamespace(backend=backend, compiler_choices=choices)
    return [each.engine_args(plain) for row, each in OPTIONS.items() if compiler_options.takes_row(backend, int(row))]


def test_a_gpu_meets_each_level_kind_of_graph_and_pass(choices):
    from vllm.config import CompilationConfig

    asked = rows("cuda", choices)
    configs = [each["compilation_config"] for each in asked]
    assert {each["optimization_level"] for each in asked} == {*choices.levels} >= {0, 3}
    assert {each["cudagraph_mode"] for each in configs} == {*choices.graph_kinds} >= {"NONE", "FULL"}
    assert {name for each in configs for name in each.get("pass_config", ())} == {*choices.passes} >= {"fuse_act_quant"}
    assert {op for each in configs for op in CompilationConfig(**each).custom_ops} == {"all", "none"}


def test_a_backend_gets_only_the_options_that_it_obeys(choices):
    assert {name for each in rows("cpu", choices) for name in each["compilation_config"]} == {"custom_ops"}
    assert rows("hpu", choices) == []


@pytest.mark.parametrize(
    ("changes", "holds"),
    [
        ({}, True),
        ({"level": 2}, False),
        ({"custom_ops": ("none",)}, False),
        ({"native_ops": ("rms_norm",)}, False),
        ({"custom_ops": ("all", "-rms_norm"), "native_ops": ("rms_norm",)}, True),
    ],
)
def test_an_option_that_is_not_in_force_shows(choices, changes, holds):
    compiler = replace(CompilerInForce(3, "NONE", ("all",)), **changes)
    assert OPTIONS["3"].took_effect(replace(PLAIN, asked=rows("cpu", choices)[3], compiler=compiler)) == holds


def test_what_vllm_drops_is_named_and_the_steps_are_held_to_the_rest(choices):
    asked = rows("cuda", choices)[2]
    facts = replace(PLAIN, asked=asked, compiler=CompilerInForce(2, "PIECEWISE", ("all",)), capture_sizes=(1, 2, 4))
    assert compiler_options.dropped(facts) == [
        *sorted(asked["compilation_config"]["pass_config"]),
        "FULL graphs, for PIECEWISE",
    ]
    assert compiler_options.decode_proof(facts).any_of == ("graph-pieces",)
    assert not OPTIONS["2"].took_effect(facts)
