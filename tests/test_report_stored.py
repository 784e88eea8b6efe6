"""Files that users already hold must keep opening. Add a sample for a new format; never edit these."""

import json
from datetime import date
from pathlib import Path

from report_builders import LLAMA, LLAMA_COMPILED, MISTRAL

from vllm_conformance.cli.reports import gate
from vllm_conformance.results.known import Judgement, load_known_failures
from vllm_conformance.results.reader import read_report

STORED = Path(__file__).parent / "stored"


def test_a_format_1_report_opens_whole(capsys):
    directory = STORED / "report-format-1"
    report = read_report(directory)
    lines = (directory / "results.jsonl").read_text().splitlines()
    assert report.records == [json.loads(line) for line in lines]
    assert report.plan == [each["id"] for each in report.cases] == [LLAMA, LLAMA_COMPILED, MISTRAL]
    assert (report.shard, report.selection["profile"]) == ((1, 1), "standard")
    assert report.environments[0]["build"]["vllm"] == "0.32.0+cpu"
    assert report.cells[0]["steps"]["plain"]["worst"] == 0.02
    assert gate([directory], [directory]) == 0
    assert "cpu has 1 known failure" in capsys.readouterr().out


def test_a_format_1_known_failure_file_opens_whole():
    known = load_known_failures([STORED / "known-failures-format-1.toml"])

    def judge(vllm="0.32.0", device="Example device", today=date(2030, 1, 31)):
        return known.judge(LLAMA_COMPILED, "fail", "logprobs differ", vllm, device, today)

    assert judge() == Judgement(True, "The fused kernel rounds early", "https://example.com/issues/1")
    assert judge(vllm="0.33.0") == judge(device="Other") == Judgement()
    assert "expired" in judge(today=date(2030, 2, 1)).problem
    assert [each.text for each in known.entries[1].patterns] == [
        "cpu/mistral/stock/*",
        "cpu/mistral/regional/*",
    ]
