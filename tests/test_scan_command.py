"""The output and exit status of `vllm-conformance scan`."""

import pytest

from vllm_conformance.scan import scan_paths
from vllm_conformance.scan.command import run

FAULTY = """class Model:
    def forward(self, x):
        return isinstance(self.layers[0], Cross)
"""


def test_clean_source_exits_0_and_is_never_run(tmp_path, capsys):
    (tmp_path / "model.py").write_text("raise SystemExit(9)\npattern = '\\d'\n")

    assert run([tmp_path]) == 0
    assert capsys.readouterr() == ("", "files scanned: 1, not scanned: 0, findings: 0\n")


def test_a_finding_exits_1_and_is_printed_once(tmp_path, capsys):
    model = tmp_path / "model.py"
    model.write_text(FAULTY)

    assert run([tmp_path, model]) == 1
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith(f"{model}:3: `isinstance(self.layers[0], Cross)`")
    assert "Model.forward" in line


@pytest.mark.parametrize("content", [b"def f(:", b"def forward(:", b"x = '\xff'", b"\0", b"# coding: rot13"])
def test_a_bad_file_is_reported_and_the_scan_goes_on(tmp_path, capsys, content):
    bad = tmp_path / "bad.py"
    bad.write_bytes(content)
    assert run([tmp_path]) == 2
    assert f"{bad}: not scanned: " in capsys.readouterr().err

    (tmp_path / "model.py").write_text(FAULTY)
    assert run([tmp_path]) == 1


def test_source_too_deep_to_follow_does_not_stop_the_scan(tmp_path):
    deep = tmp_path / "deep.py"
    deep.write_text(FAULTY.replace("isinstance(self.layers[0], Cross)", "x" + " + x" * 1500))
    (tmp_path / "model.py").write_text(FAULTY)

    result = scan_paths([tmp_path])

    assert [each.path for each in result.unreadable] == [deep]
    assert (len(result.findings), result.files) == (1, 1)


def test_a_missing_path_exits_2_even_beside_findings(tmp_path, capsys):
    (tmp_path / "model.py").write_text(FAULTY)

    assert run([tmp_path / "absent", tmp_path]) == 2
    out, err = capsys.readouterr()
    assert "model.py:3:" in out
    assert f"{tmp_path / 'absent'}: not scanned: No such file" in err


def test_a_folder_without_python_exits_2(tmp_path, capsys):
    (tmp_path / "notes.txt").write_text(FAULTY)

    assert run([tmp_path]) == 2
    assert "no Python file" in capsys.readouterr().err
