"""The reference's scores are used again only for the very same output, model and code."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from vllm_conformance.backends.cpu import CPU
from vllm_conformance.core.errors import Nonconformance
from vllm_conformance.core.traffic import Completion, Logprobs, Request, Run
from vllm_conformance.engine.environment import base_environment
from vllm_conformance.models.catalogue import find_model
from vllm_conformance.oracle.processing import Mistake
from vllm_conformance.pool.host import Host
from vllm_conformance.pool.pool import EnginePool, Settings
from vllm_conformance.reference import score_cache
from vllm_conformance.reference.client import ReferenceClient
from vllm_conformance.reference.score_cache import ScoreCache
from vllm_conformance.specs.spec import EngineSpec

pytest.importorskip("transformers")

LLAMA = find_model("llama")
IDS, VALUES = np.array([[7, 9], [8, 9]]), np.array([[-5, -6], [-5, -6]], np.float32)
DONE = Completion(Request((3, 4, 5), 2, logprobs=2), 0, (7, 8), "length", logprobs=Logprobs(IDS, VALUES))


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VC_CACHE", str(folder))
        with Host.shared(base_environment(2)):
            yield folder


@pytest.fixture
def audit(cache, monkeypatch):
    """Audits in a pool of its own, as a new run would. Gives the entry, and whether Transformers was asked."""
    shutil.rmtree(cache / "scores", ignore_errors=True)
    asked, ask = [], ReferenceClient.ask
    monkeypatch.setattr(ReferenceClient, "ask", lambda *args: asked.append(args) or ask(*args))

    def in_new_lab(done=DONE, model=LLAMA, dtype="bfloat16", settings=None, **options):
        asked.clear()
        pool = EnginePool(settings or Settings(), print)
        try:
            reference = pool.reference(EngineSpec(CPU, model, CPU.mode("eager"), dtype))
            [entry] = reference.audit(Run((done,), ()), **options)
        finally:
            pool.close()
        return entry, bool(asked)

    return in_new_lab


def test_the_same_output_gets_the_same_judgement_without_scoring(audit):
    (first, scored_first), (second, scored_second) = audit(), audit()
    assert (scored_first, scored_second) == (True, False)
    assert first.decode.engine.all()
    assert repr(second) == repr(first)


@pytest.mark.parametrize(
    "change",
    [
        {"done": replace(DONE, logprobs=Logprobs(IDS, np.nextafter(VALUES, np.float32(0))))},
        {"done": replace(DONE, tokens=(7, 10))},
        {"done": replace(DONE, request=replace(DONE.request, prompt=(3, 4, 6)))},
        {"done": replace(DONE, request=replace(DONE.request, presence_penalty=1.0))},
        {"dtype": "float16"},
        {"mistakes": [Mistake.NO_PROCESSING]},
        {"fp8_kv_cache": True},
        {"settings": Settings(seed=1)},
        {"model": replace(LLAMA, recipe=replace(LLAMA.recipe, config={"rms_norm_eps": 0.04}))},
    ],
    ids=["last-bit", "token", "prompt", "penalty", "dtype", "mistakes", "fp8", "seed", "recipe"],
)
def test_any_change_is_scored_anew(audit, change):
    audit()
    assert audit(**change)[1]


def test_a_checkpoint_that_is_edited_in_place_is_scored_anew(audit, cache, tmp_path):
    audit()
    folder = Path(shutil.copytree(next((cache / "checkpoints").glob("llama-*")), tmp_path / "mine"))
    model, weights = find_model(str(folder)), folder / "model.safetensors"
    audit(model=model)
    assert not audit(model=model)[1]
    stored, stamp = weights.read_bytes(), weights.stat().st_mtime_ns
    weights.write_bytes(stored[:-4] + bytes(4))
    os.utime(weights, ns=(stamp, stamp))
    assert audit(model=model)[1]


def test_release_neither_reads_nor_writes_scores(audit, cache):
    release = Settings(empty_caches=True)
    audit(settings=release)
    assert not (cache / "scores").exists()
    audit()
    assert audit(settings=release)[1]


def test_malformed_output_fails_every_time(audit):
    for _ in range(2):
        with pytest.raises(Nonconformance, match="malformed"):
            audit(replace(DONE, tokens=(7,)))


def test_no_score_outlives_a_change_in_the_suite(tmp_path, monkeypatch):
    source = tmp_path / "oracle.py"
    monkeypatch.setattr(score_cache, "PACKAGE", tmp_path)
    source.write_text("DOUBT = 4")
    assert [ScoreCache(tmp_path / "scores").get("output", lambda n=n: n) for n in (1, 2)] == [1, 1]
    source.write_text("DOUBT = 3")
    assert ScoreCache(tmp_path / "scores").get("output", lambda: 3) == 3


def test_a_damaged_entry_is_scored_and_kept_again(tmp_path):
    cache = ScoreCache(tmp_path)
    cache.get("output", lambda: "first")
    [entry] = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-3])
    assert [cache.get("output", lambda n=n: n) for n in (2, 3)] == [2, 2]


def test_a_folder_that_cannot_be_written_only_costs_time(tmp_path):
    (tmp_path / "file").touch()
    cache = ScoreCache(tmp_path / "file" / "scores")
    assert [cache.get("output", lambda n=n: n) for n in (1, 2)] == [1, 2]
    cache.trim()


def test_the_cache_keeps_to_its_size_by_dropping_what_was_unused_for_longest(tmp_path, monkeypatch):
    monkeypatch.setattr(score_cache, "MOST_BYTES", 2500)
    cache = ScoreCache(tmp_path)
    for name in ("used again", "idle"):
        cache.get(name, lambda: bytes(1000))
    for entry in tmp_path.iterdir():
        os.utime(entry, (0, 0))
    for name in ("used again", "new"):
        cache.get(name, lambda: bytes(1000))
    cache.get("huge", lambda: bytes(score_cache.MOST_ENTRY_BYTES))
    cache.trim()
    dropped = [name for name in ("used again", "idle", "new", "huge") if cache.get(name, lambda: None) is None]
    assert dropped == ["idle", "huge"]
