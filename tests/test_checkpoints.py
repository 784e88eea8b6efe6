"""A checkpoint that cannot be used is refused with its cause and a way forward."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest

from vllm_conformance.core.errors import UsageError
from vllm_conformance.models.catalogue import find_model

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
hub = pytest.importorskip("huggingface_hub")

from vllm_conformance.reference.child.service import ReferenceService  # noqa: E402

TEBIBYTE = 2**40


def prepare(selector, trust_remote_code=False):
    with torch.no_grad():  # Puts back the switch that the service turns off.
        return ReferenceService(mock.Mock()).prepare(find_model(str(selector)), 0, trust_remote_code)


@pytest.fixture(autouse=True)
def client(monkeypatch):
    client = mock.Mock()
    client.model_info.return_value.siblings = []
    monkeypatch.setattr(hub, "model_info", client.model_info)
    monkeypatch.setattr(hub, "snapshot_download", client.snapshot_download)
    return client


def test_a_missing_folder(tmp_path):
    with pytest.raises(UsageError, match="no such file or folder"):
        prepare(tmp_path / "absent")


def test_a_missing_folder_that_looks_like_a_hub_id(client):
    client.snapshot_download.side_effect = OSError("Repository not found.\nMore.")
    with pytest.raises(UsageError, match=r"models/absent is not a folder here, .*: Repository not found\.$"):
        prepare("models/absent")


def test_a_folder_without_a_configuration(tmp_path):
    with pytest.raises(UsageError, match=r"holds no config\.json"):
        prepare(tmp_path)


def test_a_folder_without_weights(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(UsageError, match=r"cannot load it: .*model\.safetensors"):
        prepare(tmp_path)


def test_a_gated_model(client):
    client.snapshot_download.side_effect = hub.errors.GatedRepoError("403", response=mock.MagicMock())
    with pytest.raises(UsageError, match=r"owner/gated is gated: .*HF_TOKEN"):
        prepare("owner/gated")


def test_remote_code_runs_only_when_allowed(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder, trace = tmp_path / "model", tmp_path / "ran"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    (folder / "own.py").write_text(f"open({str(trace)!r}, 'w').close()")
    with pytest.raises(UsageError, match="runs code of its own; --trust-remote-code"):
        prepare(folder)
    assert not trace.exists()
    with pytest.raises(UsageError, match="cannot read its configuration"):
        prepare(folder, trust_remote_code=True)
    assert trace.exists()


@pytest.mark.parametrize("name", ["model-00001-of-00001.safetensors", "pytorch_model.bin"])
def test_a_folder_too_large_for_the_host(tmp_path, monkeypatch, name):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / name).write_bytes(bytes(2**12))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=2**12))
    with pytest.raises(UsageError, match=r"too large for the host reference.*its config\.json"):
        prepare(tmp_path)


def test_a_hub_model_too_large_is_not_downloaded(client):
    client.model_info.return_value.siblings = [SimpleNamespace(rfilename="model.safetensors", size=8 * TEBIBYTE)]
    with pytest.raises(UsageError, match="needs about 32768 GiB"):
        prepare("owner/huge")
    client.snapshot_download.assert_not_called()
