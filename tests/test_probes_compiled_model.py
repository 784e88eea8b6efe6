import pytest

from tests.probe_doubles import install, profiled
from vllm_conformance.internals.for_probes import ENTRANCES
from vllm_conformance.probes.compiled_model import compiled_model_signal


@pytest.mark.parametrize(("module", "name"), [name.rsplit(".", 1) for name in ENTRANCES])
def test_each_entrance_to_a_compiled_model_is_counted(monkeypatch, module, name):
    entrance = type(name, (), {"__call__": lambda self: None})
    parts = module.split(".")
    for length in range(1, len(parts)):
        install(monkeypatch, ".".join(parts[:length]))
    install(monkeypatch, module, **{name: entrance})

    assert compiled_model_signal(profiled(entrance(), entrance())) == {"compiled-model": 2}
    assert compiled_model_signal(profiled(lambda: None)) == {"compiled-model": 0}
