"""How `gate` grows with the number of cases: python benchmarks/gate_scale.py"""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from report_builders import many_cases, write_report

SIZES = (10_000, 100_000)
SHARDS = 4
GATE = """
import sys
from vllm_conformance.report.commands import gate
sys.exit(gate(sys.argv[2:], baseline=sys.argv[2:] if sys.argv[1] == "baseline" else []))
"""


def write_shards(folder: Path, size: int) -> list[Path]:
    cases, each = list(many_cases(size)), size // SHARDS
    return [
        write_report(folder / str(index), cases[index * each : (index + 1) * each], shard=[index + 1, SHARDS])
        for index in range(SHARDS)
    ]


def gate_seconds(shards: list[Path], form: str) -> float:
    """In a new process, so that start-up counts."""
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", GATE, form, *shards], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def main() -> None:
    print(f"{'cases':>8} {'MB':>6} {'gate, s':>8} {'with a baseline, s':>19}")
    rows = []
    for size in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            shards = write_shards(Path(folder), size)
            megabytes = sum((shard / "results.jsonl").stat().st_size for shard in shards) / 1e6
            alone, compared = gate_seconds(shards, "alone"), gate_seconds(shards, "baseline")
        rows.append((alone, compared))
        print(f"{size:>8,} {megabytes:>6.0f} {alone:>8.2f} {compared:>19.2f}")
    alone, compared = (large / small for small, large in zip(*rows, strict=True))
    print(f"{'ratio':>8} {'':>6} {alone:>8.1f} {compared:>19.1f}")


if __name__ == "__main__":
    main()
