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


def chain(depth, calls):
    """Each method calls the next, with other arguments each time, and the last tests the layer's class."""
    text = "class Model:\n    def forward(self, x):\n        return self.f0(self.layers[0])\n"
    for level in range(depth):
        names = ", ".join(["layer", *(f"a{each}" for each in range(level))])
        passed = " or ".join(
            f"self.f{level + 1}({names}, {value})" for value in ("layer", "None", "self", "self.layers")[:calls]
        )
        text += f"    def f{level}(self, {names}):\n        return {passed}\n"
    return f"{text}    def f{depth}(self, layer, *rest):\n        return isinstance(layer, Cross)\n"


@pytest.mark.parametrize(
    ("source", "status", "said"),
    [
        (chain(30, 1), 1, "isinstance"),
        (chain(60, 1), 2, "deeper than the limit"),
        (chain(14, 4).replace("isinstance", "print"), 2, "limit of 5,000"),
    ],
    ids=["deep", "too-deep", "too-many-ways"],
)
def test_past_a_limit_it_says_so_and_does_not_pass(tmp_path, capsys, source, status, said):
    (tmp_path / "model.py").write_text(source)
    assert run([tmp_path]) == status
    assert said in "".join(capsys.readouterr())
