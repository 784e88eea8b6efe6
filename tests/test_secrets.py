"""No secret reaches a report, wherever it stood, and nothing else is taken for one."""

import json

import pytest
from report_builders import LLAMA, case, write_report

from vllm_conformance.core import secrets
from vllm_conformance.core.secrets import remember_secrets, shown, without_secrets
from vllm_conformance.engine.environment import reportable
from vllm_conformance.results.ledger import Ledger
from vllm_conformance.results.reader import read_report
from vllm_conformance.session.views import write_views

SECRET = "Zq7wXk29Lm"


@pytest.mark.parametrize(
    "text",
    [
        f"cannot reach https://me:{SECRET}@hub.example.org/api",
        f"serve --api-key {SECRET} --port 1",
        f"['--hf-token', '{SECRET}']",
        f"Authorization: Bearer {SECRET}",
        f"GET https://store.example.org/model?sv=1&sig={SECRET}&sp=r",
        f"non-default args: {{'api_key': ['{SECRET}']}}",
        f'{{"password": "{SECRET}"}}',
        f"{{'password': 'a,b {SECRET}'}}",
    ],
)
def test_a_secret_is_known_by_its_shape_in_messages_logs_and_views(tmp_path, text):
    write_report(tmp_path, [case(LLAMA, "fail", message=text)])
    ledger = Ledger.resume(tmp_path)
    ledger.append_log("engine.log", text)
    ledger.close()
    write_views(tmp_path)
    written = [file.read_text() for file in tmp_path.rglob("*") if file.is_file()]
    assert sum("(withheld)" in each for each in written) >= 3
    assert not any(SECRET in each for each in written)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("VLLM_API_KEYS", f"other123,{SECRET}"),
        ("HABANA_GITHUB_PAT", SECRET),
        ("HF_ENDPOINT", f"https://me:{SECRET}@hub.example.org"),
    ],
)
def test_a_secret_of_the_environment_is_known_wherever_it_turns_up(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert without_secrets(f"refused {SECRET}!") == "refused (withheld)!"


def test_a_variable_that_is_not_known_to_be_harmless_is_kept_as_a_mark():
    kept = reportable({"VLLM_EXTRA_ARGS": f"--login {SECRET}", "VLLM_PLUGINS": "hpu", "VLLM_USE_X": "1"})
    assert SECRET not in json.dumps(kept)
    assert (kept["VLLM_PLUGINS"], kept["VLLM_USE_X"]) == ("hpu", "1")


@pytest.mark.parametrize(
    "text",
    [
        "max_tokens=13, stop_token_ids=[4], 'api_key': None",
        "--max-num-batched-tokens 192",
        "https://github.com/vllm-project/vllm/issues/48421",
        "token 17: key=value",
        "booting cpu/hf_llama3_8b_instruct/eager and sk-llama-3-8b-instruct-v2",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert without_secrets(text) == text


@pytest.mark.parametrize(
    ("arguments", "secret"),
    [
        ({"additional_config": {"license_key": SECRET}}, SECRET),
        ({"additional_config": {"store": {"credentials": {"user": SECRET}}}}, SECRET),
        ({"additional_config": {"db_pass": f"a,'\"\\{SECRET}"}}, SECRET),
        ({"additional_config": {"client": json.dumps({"region": "eu", "auth": SECRET})}}, SECRET),
        ({"additional_config": {"licenseKey": "ab1"}}, "ab1"),
        ({"api_key": [90817263]}, "90817263"),
    ],
)
def test_a_secret_argument_is_withheld_however_the_engine_prints_it(tmp_path, monkeypatch, arguments, secret):
    monkeypatch.setattr(secrets, "_from_arguments", set())
    remember_secrets(arguments)
    printed = f"non-default args: {arguments} or {json.dumps(arguments)}"
    write_report(tmp_path, [case(LLAMA, "crash", message=printed)], selection={"arguments": shown("", arguments)})
    assert len(read_report(tmp_path).cases) == 1
    assert secret not in json.dumps(read_report(tmp_path).records[1:])


def test_a_secret_changes_no_id_and_no_number(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "12345678")
    named = case("cpu/hf_llama3_8b_instruct-12345678/eager/bfloat16/parity.decode", seconds=0.12345678)
    assert read_report(write_report(tmp_path, [named])).cases == [named]
    counts = {"eos_token_id": 151645, "num_key_value_heads": 2, "num_experts_per_token": 2}
    assert shown("hf_overrides", counts) == counts
