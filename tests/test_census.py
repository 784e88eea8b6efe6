"""What served each engine is on record, and losing it fails the gate."""

import sys
from dataclasses import replace

import pytest
from report_builders import LLAMA, case, environment, write_report
from running import PLANTED, records

from vllm_conformance import backends, cli
from vllm_conformance.backends.cpu import CPU
from vllm_conformance.core.facts import Stack
from vllm_conformance.core.outcome_record import OutcomeRecord
from vllm_conformance.core.paths import FIXTURES
from vllm_conformance.engine.environment import base_environment
from vllm_conformance.gate.losses import Loss, as_causes
from vllm_conformance.models.catalogue import find_model
from vllm_conformance.models.checkpoint import Checkpoint
from vllm_conformance.pool.host import absence
from vllm_conformance.results.known import load_known_failures
from vllm_conformance.results.known.draft import draft
from vllm_conformance.specs.purposes import NAMES
from vllm_conformance.specs.spec import EngineSpec

sys.path.insert(0, str(PLANTED))

from trials import bench

CELL = LLAMA.rpartition("/")[0]
VENDORS = {"kind": "Linear", "chosen": "Method", "operators": ["acme::mm"], "libraries": ["acme"]}
STOCK = {"kind": "Linear", "chosen": "Method", "operators": ["_C::mm"], "libraries": ["vllm"]}
TRITON = {"kind": "Linear", "chosen": "Method", "operators": ["triton::mm"], "libraries": ["triton"]}
NATIVE = {"kind": "Linear", "chosen": "Method", "operators": []}


def report(folder, layer=VENDORS, version="1.0", seed=0, **more):
    census = {"type": "census", "cell": CELL, "setup": "plain", "steps": {"decode": more.pop("decode", {})}, **more}
    census |= {"layers": {"layers.0.up": layer}, "libraries": dict.fromkeys(layer.get("libraries", ()), version)}
    stack = environment() | {"identity": {"suite_code": "a"}}
    return str(write_report(folder, [case(LLAMA)], extra=[census], environments=[stack], selection={"seed": seed}))


def gate(capsys, *words):
    return cli.main(["gate", *map(str, words)]), capsys.readouterr().out


@pytest.mark.parametrize(
    ("before", "now", "said"),
    [
        ({}, {"layer": STOCK}, "Nothing of acme serves any more. It was 1.0."),
        ({}, {"layer": STOCK}, "fell from Method with acme::mm to Method with _C::mm. See layers.0.up (Linear)."),
        ({"layer": STOCK}, {"layer": NATIVE}, "fell from Method with _C::mm to Method in plain torch."),
        ({}, {"decode": {"graph_breaks": {"a.py in f": 3}}}, "graph breaks, at a.py in f. A decode step has 3"),
        ({"decode": {"host_waits": {"item": 1}}}, {"decode": {"host_waits": {"item": 2}}}, "has 2, and had 1"),
        ({}, {"failure": "it crashed"}, "The census could not be taken. it crashed"),
    ],
)
def test_a_loss_fails_the_gate_until_a_drafted_entry_accepts_it(tmp_path, capsys, before, now, said):
    words = [report(tmp_path / "new", **now), "--baseline", report(tmp_path / "old", **before)]
    status, printed = gate(capsys, *words)
    assert (status, said in printed) == (1, True), printed
    assert cli.main(["draft", *words]) == 0
    (tmp_path / "known.toml").write_text(capsys.readouterr().out)
    status, printed = gate(capsys, *words, "--known-failures", tmp_path / "known.toml")
    assert (status, "Lost, and accepted" in printed) == (0, True), printed


def test_a_loss_that_is_accepted_for_one_kind_of_layer_is_not_accepted_for_another(tmp_path):
    fell = [Loss("cpu/llama/eager/bfloat16", "layer", "A layer fell.", (kind,)) for kind in ("QKV", "LMHead")]
    (tmp_path / "known.toml").write_text(draft(as_causes(fell[:1])))
    [entry] = load_known_failures([tmp_path / "known.toml"]).entries
    assert [entry.fits(OutcomeRecord.of(loss.case)) for loss in fell] == [True, False]


@pytest.mark.parametrize(
    ("before", "now"),
    [
        ({"layer": STOCK}, {}),
        ({"layer": STOCK}, {"layer": TRITON}),
        ({"decode": {"host_waits": {"here": 2}}}, {"decode": {"host_waits": {"there": 2}}}),
        ({}, {"decode": {"host_waits": {"for each expert": 2}}, "seed": 1}),
    ],
)
def test_a_gain_or_a_move_is_no_loss(tmp_path, capsys, before, now):
    assert gate(capsys, report(tmp_path / "new", **now), "--baseline", report(tmp_path / "old", **before))[0] == 0


def test_a_librarys_version_is_part_of_the_identity(tmp_path, capsys):
    _, printed = gate(capsys, report(tmp_path / "new", version="1.1"), "--baseline", report(tmp_path / "old"))
    assert "library acme 1.1 against 1.0" in printed
    assert "100% of the 1 layers that ran uncompiled used vendor code" in printed


@pytest.mark.parametrize("name", backends.known_backends())
def test_whatever_the_suite_sets_has_a_purpose(name):
    backend, tiny = backends.known_backends()[name], Checkpoint("path", 512, (2,), None, 64, None, (), frozenset())
    spec = EngineSpec(backend, find_model("llama"), backend.mode(backend.default_mode), "float32")
    own = {*spec.arguments(tiny, {}, False), *spec.declared_variables} - {*spec.mode.engine_args}
    # Tenstorrent's plugin finds its model by a variable.
    assert own - NAMES <= {"model", "dtype", "HF_MODEL"}


def test_the_callers_environment_gains_only_variables_with_a_purpose(monkeypatch):
    monkeypatch.setattr("os.environ", {})
    assert base_environment(1).keys() - NAMES == {"VC_CALLERS"}


def test_an_extension_is_chosen_over_its_base_and_has_its_known_faults(monkeypatch):
    acme = CPU.extended("acme", env={"ACME": "1"}, libraries=("acme",))
    monkeypatch.setitem(backends.known_backends(), "acme", acme)
    assert acme.env == CPU.env | {"ACME": "1"}
    assert backends.backend_for(CPU.platforms) is acme
    assert absence(CPU, Stack(CPU.platforms, {})) is None
    known = load_known_failures([], sorted((FIXTURES / "known-failures").glob("*.toml")))
    ended = OutcomeRecord("fail", "The engine's logprobs differ from the reference.", error=1.0)
    assert known.judge("acme/deepseek_v2/eager/bfloat16/parity.decode", ended, "0.32.0", "", None).shipped


@pytest.mark.parametrize(("words", "model"), [([], "gpt2"), (["--model=bloom"], "bloom")])
def test_a_configurations_model_is_tested_unless_one_is_named(tmp_path, capsys, words, model):
    (tmp_path / "serve.yaml").write_text("model: gpt2\n")
    assert cli.main(["list", "--backend=cpu", f"--engine-config={tmp_path / 'serve.yaml'}", *words]) == 0
    assert {line.split("/")[1] for line in capsys.readouterr().out.split()} == {model}


class TestOnRealEngines:
    @pytest.fixture(scope="class")
    def run(self, tmp_path_factory):
        def of(planted, *words):
            folder = tmp_path_factory.mktemp("report")
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("PLANTED_FAULT", planted)
                cli.main(["run", "--backend=cpu", "--model=llama", "--mode=eager", f"--report={folder}", *words])
            return folder

        with bench():
            yield of

    @pytest.fixture(scope="class")
    def clean(self, run):
        return run("", "--check=mode.dtype")

    def test_it_has_operators_by_name_and_does_not_depend_on_what_was_served_before(self, run, clean):
        [census] = records(clean, "census")
        assert any(name.startswith("_C::") for name in census["steps"]["decode"]["operators"])
        assert census["layers"]["model.layers.0.self_attn.attn"]["libraries"] == ["vllm"]
        assert records(run("", "--check=batch.drain", "--check=sampling.seeds-logprobs"), "census") == [census]

    @pytest.mark.parametrize(
        ("planted", "said"),
        [
            ("rotary-falls-back-to-native", "RotaryEmbedding.forward_native in plain torch. See model.layers.0"),
            ("host-waits-in-each-layer", "more host waits, at aten::_local_scalar_dense in LlamaMLP"),
        ],
    )
    def test_a_planted_loss_passes_every_case_and_fails_the_gate(self, run, clean, capsys, planted, said):
        folder = run(planted, "--check=mode.dtype")
        assert gate(capsys, folder)[0] == 0
        status, printed = gate(capsys, folder, "--baseline", clean)
        assert (status, said in printed) == (1, True), printed

    def test_a_library_that_is_declared_must_serve(self, run, monkeypatch):
        monkeypatch.setitem(backends.known_backends(), "cpu", replace(CPU, libraries=("vllm", "acme")))
        [found] = records(run("", "--check=mode.libraries"), "case")
        assert (found["status"], found["culprits"]) == ("fail", ["acme"])

    def test_copies_and_waits_are_told_by_the_device(self):
        torch = pytest.importorskip("torch")
        from vllm_conformance.engine.child.counting import Counting

        counting = Counting(None, "meta", False)

        def step():
            torch.ones(2).to("meta")
            torch.ones(1).item()
            torch.cpu.synchronize()

        counting.start()
        step()
        counting.stop(lambda calls: {})
        counts = counting.census(["decode"]).steps["decode"]
        assert (counts.copies, [name.split()[0] for name in counts.host_waits]) == (1, ["synchronize"])
