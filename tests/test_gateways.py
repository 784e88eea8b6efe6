"""The HTTP client, against local servers that behave as gateways do."""

import contextlib
import gc
import http.server
import json
import threading
import time
from unittest.mock import MagicMock

import pytest

from vllm_conformance.core.errors import SuiteError, Timeout
from vllm_conformance.core.traffic import Request
from vllm_conformance.engine.http import client
from vllm_conformance.engine.http.calls import Call
from vllm_conformance.engine.http.driver import HttpDriver
from vllm_conformance.process.progress import Progress

CALL = Call(Request((3, 4), 1), raw=b"{}")


@pytest.fixture
def driver_of(monkeypatch):
    monkeypatch.setattr(client, "RETRY_SECONDS", (0.01, 0.01))
    with contextlib.ExitStack() as stack:

        def start(answer):
            class Handler(http.server.BaseHTTPRequestHandler):
                def do_POST(self):
                    self.rfile.read(int(self.headers.get("Content-Length", 0)))
                    status, parts = answer(self)
                    self.send_response(status)
                    self.end_headers()
                    with contextlib.suppress(OSError):
                        self.wfile.writelines(parts)

                do_GET = do_POST

            server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            stack.callback(server.shutdown)
            launch = MagicMock(step_timeout=0.5, progress=Progress(print))
            return HttpDriver(launch, f"http://127.0.0.1:{server.server_port}")

        yield start


def without_end(part):
    while True:
        time.sleep(0.002)
        yield part


@pytest.mark.parametrize(
    ("stream", "part"), [(True, b": keep-alive\n\n"), (True, b'data: {"choices": []}\n\n'), (False, b" ")]
)
def test_an_answer_that_is_only_kept_alive_is_a_hang(driver_of, stream, part):
    driver = driver_of(lambda _: (200, without_end(part)))
    with pytest.raises(Timeout):
        driver.send([Call(CALL.request, stream=stream, raw=b"{}")])
    with pytest.raises(Timeout):
        driver.client.fetch("/health")


@pytest.mark.parametrize("watch_health", [False, True])
def test_a_hang_leaves_nothing_for_the_garbage_collector_to_log(driver_of, caplog, watch_health):
    served = driver_of(lambda _: (200, without_end(b" "))).client
    with pytest.raises(Timeout):
        served.send([(CALL, CALL.raw)] * 3, lambda silence: silence > 0.1, watch_health)
    gc.collect()
    assert [record.message for record in caplog.records if record.name == "asyncio"] == []


@pytest.mark.parametrize("status", [502, 503, 504])
def test_a_gateways_passing_error_is_not_the_engines_answer(driver_of, status):
    answers = iter([(status, [b"<html>Bad gateway"]), (200, [json.dumps({"choices": []}).encode()])])
    [reply], _ = driver_of(lambda _: next(answers)).send([CALL])
    assert reply.answer == {"choices": []}


def test_a_gateway_that_keeps_failing_leaves_the_case_unjudged(driver_of):
    driver = driver_of(lambda handler: (200 if handler.path == "/health" else 502, []))
    with pytest.raises(SuiteError, match="gateway keeps failing"):
        driver.send([CALL])


def test_a_key_for_openai_is_sent_nowhere(driver_of, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", "for-another-party")
    assert (
        driver_of(lambda handler: (200, [str(handler.headers["Authorization"]).encode()])).client.fetch("/") == "None"
    )
