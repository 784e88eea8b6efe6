"""No secret reaches a report, wherever it stood, and nothing else is taken for one."""

import json

import pytest
from report_builders import LLAMA, case, write_report

from vllm_conformance.core.secrets import without_secrets
from vllm_conformance.engine.environment import reportable
from vllm_conformance.results.ledger import Ledger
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
    shown = reportable({"VLLM_EXTRA_ARGS": f"--login {SECRET}", "VLLM_PLUGINS": "hpu", "VLLM_USE_X": "1"})
    assert SECRET not in json.dumps(shown)
    assert (shown["VLLM_PLUGINS"], shown["VLLM_USE_X"]) == ("hpu", "1")


@pytest.mark.parametrize(
    "text",
    [
        "max_tokens=13, stop_token_ids=[4], 'api_key': None",
        "--max-num-batched-tokens 192",
        "https://github.com/vllm-project/vllm/issues/48421",
        "token 17: key=value",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert without_secrets(text) == text
