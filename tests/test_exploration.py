"""`--explore` finds a fault in a live engine, and `--replay` runs what it saved."""

import json
import re
from pathlib import Path

import pytest
from running import LLAMA_EAGER, PLANTED, by_requirement, environment, suite

# Else the search may meet vLLM's own crash first.
MENDED = "chunked-seeds-mended"


@pytest.mark.long
def test_a_failing_schedule_is_shrunk_and_replays(tmp_path):
    def run(planted, *options):
        env = environment(PLANTED, PLANTED_FAULT=planted)
        suite("run", *LLAMA_EAGER, *options, "--report", tmp_path, "--overwrite", env=env)
        return by_requirement(tmp_path)

    faulty = f"{MENDED} presence-ignored"
    found = run(faulty, "--check=scheduling.explore", "--explore=50")["scheduling.explore"]
    assert found["status"] == "fail", found["message"]
    schedule = Path(re.search(r"--replay (.+)", found["message"])[1])
    [request] = json.loads(schedule.read_text())["requests"]
    assert request["presence_penalty"]

    replay = ("--check=scheduling.replay", "--replay", schedule)
    assert run(faulty, *replay)["scheduling.replay"]["status"] == "fail"
    clean = run(MENDED, *replay, "--explore=5")
    assert {case["status"] for case in clean.values()} == {"pass"}
    assert clean["scheduling.explore"]["measurements"]["schedules"] == 5
