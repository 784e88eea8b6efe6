"""`--endpoint`, against one real vLLM server. The tests run in order, as a server is cold only once."""

import http.server
import re
import shutil
import socket
import sys
import threading

import pytest
from running import PLANTED, by_requirement, checks, environment, suite

from vllm_conformance import cli
from vllm_conformance.engine.environment import base_environment
from vllm_conformance.engine.http.address import server_url
from vllm_conformance.pool import endpoint
from vllm_conformance.pool.host import Host

sys.path.insert(0, str(PLANTED))

from planted_faults import FAULTS
from serving import served

KEY = "hunter2-hunter2"


@pytest.fixture(autouse=True, scope="module")
def as_a_client():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("VLLM_API_KEY", KEY)
        patch.delenv("OPENAI_API_KEY", raising=False)
        with Host.shared(base_environment(1)):
            yield


@pytest.fixture(scope="module")
def server():
    with served() as running:
        yield running


def run(url, report, *words, model="llama"):
    return cli.main(["run", f"--endpoint={url}", f"--model={model}", f"--report={report}", *words])


def test_without_vllm_it_sees_the_late_logprobs_compile_and_says_what_it_covers(server, tmp_path):
    (tmp_path / "vllm.py").write_text("raise SystemExit('the suite imported vLLM')")
    chosen = checks("latency", "parity", "lora.single", "server.text-chat", "structured.server-chat", "context.decode")
    report = tmp_path / "report"
    words = [f"--endpoint={server.url}/v1/", f"--model={server.checkpoint}", *chosen, f"--report={report}"]
    result = suite("run", *words, env=environment(tmp_path))
    found = by_requirement(report)
    assert {name: case["status"] for name, case in found.items() if case["status"] != "pass"} == {
        "latency.first-logprobs": "fail",
        **dict.fromkeys(["parity.eager", "lora.single"], "unsupported"),
    }, result.stdout
    assert found["context.decode"]["measurements"]["longest sequence"] == 1280
    assert f"--endpoint {server.url}" in found["parity.decode"]["reproduce"]
    assert "covers an endpoint only" in result.stdout
    assert re.search("Conformant: no .*covers an endpoint only", suite("gate", report).stdout)
    assert not [file for file in report.rglob("*") if file.is_file() and KEY in file.read_text()]


@pytest.mark.parametrize(
    ("name", "requirement", "message"),
    [
        ("", "server.disconnect-whole", ""),
        ("min-p-not-passed-on", "server.fields-generate", "rules out.*min_p=0.7"),
        ("early-sample-lost", "server.samples-chat", "4 were asked for"),
        ("stop-string-leaks", "server.stream-completions-plain", "text is 'uvw', and the whole answer has 'uv'"),
        ("beam-text-keeps-special-tokens", "server.beam-search-completions", "A beam's text is wrong"),
        ("bad-value-is-a-server-error", "server.bad-request", "not refused with a 4xx: top_p of 0"),
    ],
)
def test_a_fault_of_the_front_end_is_caught_and_named(server, tmp_path, name, requirement, message):
    assert not name or requirement in FAULTS[name].caught_by
    server.fault_file.write_text(name)
    try:
        assert run(server.url, tmp_path, f"--check={requirement}") == bool(name)
    finally:
        server.fault_file.write_text("")
    assert re.search(message, by_requirement(tmp_path)[requirement]["message"], re.DOTALL)


@pytest.mark.parametrize(
    ("loopback", "sign"), [(endpoint.LOOPBACK, "configuration differ"), ((), "its token 0 is '<|llama-")]
)
def test_a_wrong_model_is_refused_on_this_host_and_on_another(server, tmp_path, capsys, monkeypatch, loopback, sign):
    monkeypatch.setattr(endpoint, "LOOPBACK", loopback)
    assert run(server.url, tmp_path / "report", model="mistral") == 2
    assert sign in capsys.readouterr().err
    assert not (tmp_path / "report").exists()


def test_other_weights_under_the_same_tokenizer_are_no_parity_failure(server, tmp_path, monkeypatch):
    monkeypatch.setattr(endpoint, "LOOPBACK", ())
    assert cli.main(["checkpoint", "llama", str(tmp_path / "other"), "--seed=1"]) == 0
    shutil.copy(server.checkpoint / "tokenizer.json", tmp_path / "other")
    assert run(server.url, tmp_path, "--check=parity.decode", model=tmp_path / "other") == 2
    case = by_requirement(tmp_path)["parity.decode"]
    assert case["status"] == "error"
    assert "nothing in common" in case["message"]


@pytest.mark.parametrize(("key", "cause"), [("not-the-key", "refused the key"), ("", "needs a key")])
def test_a_refused_key_is_named_and_not_repeated(server, tmp_path, capsys, monkeypatch, key, cause):
    monkeypatch.setenv("VLLM_API_KEY", key)
    assert run(server.url, tmp_path) == 2
    said = capsys.readouterr().err
    assert cause in said
    assert "not-the-key" not in said


@pytest.mark.parametrize(("status", "cause"), [(429, "limits the rate"), (200, "is it vLLM"), (302, "is it vLLM")])
def test_a_gateway_that_turns_the_suite_away_is_named(tmp_path, capsys, status, cause):
    class Gateway(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Gateway) as gateway:
        threading.Thread(target=gateway.serve_forever).start()
        try:
            assert run(f"127.0.0.1:{gateway.server_port}", tmp_path) == 2
        finally:
            gateway.shutdown()
    assert cause in capsys.readouterr().err


def test_a_dead_server_is_named(tmp_path, capsys):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        assert run(f"127.0.0.1:{unheard.getsockname()[1]}", tmp_path) == 2
    assert "no server answers" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--endpoint=http://127.0.0.1:1"], "needs one --model"),
        (["--endpoint=ftp://127.0.0.1", "--model=llama"], "is a URL"),
        (["--endpoint=http://user:hunter2@127.0.0.1", "--model=llama"], "takes no password"),
        (["--endpoint=http://127.0.0.1:1", "--model=llama", "--mode=eager", "--mode=compile"], "one mode"),
        (["--model=http://127.0.0.1:8000/v1"], "--endpoint"),
    ],
)
def test_a_selection_that_is_no_one_server_is_refused(capsys, words, cause):
    assert cli.main(["list", *words]) == 2
    said = capsys.readouterr().err
    assert cause in said
    assert "hunter2" not in said


def test_an_endpoint_may_be_typed_as_a_base_url():
    assert {server_url(text) for text in ("LocalHost:8000", " HTTP://localhost:8000/v1/ ")} == {"http://localhost:8000"}


def test_a_checkpoint_is_not_written_over_a_users_files(tmp_path, capsys):
    (tmp_path / "config.json").write_text("mine")
    assert cli.main(["checkpoint", "llama", str(tmp_path)]) == 2
    assert "is not empty" in capsys.readouterr().err
    assert (tmp_path / "config.json").read_text() == "mine"
