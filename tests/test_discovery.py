"""Checks that are added: in a new file of conformance/, or in a vendor's package. Nothing here boots an engine."""

import shutil

import pytest
from running import ROOT, environment, run_pytest, suite

CHECK = '''
from vllm_conformance.api import Setup, features, requirement


@requirement("one")
def test_one(engine):
    """It MUST hold."""
'''
SMOKE = ("--backend=cpu", "--profile=smoke", "--mode=eager")
ADDED = "cpu/llama/eager/bfloat16/fp8_gemm.one"


@pytest.fixture
def vendor(tmp_path):
    """Installs a package of checks, and gives the environment that sees it."""

    def install(text, file="test_fp8_gemm.py", target="acme_checks"):
        for path, content in {
            "acme_checks/__init__.py": "",
            f"acme_checks/{file}": text,
            "acme-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: acme\nVersion: 1\n",
            "acme-1.dist-info/entry_points.txt": f"[vllm_conformance.checks]\nacme = {target}\n",
        }.items():
            (tmp_path / path).parent.mkdir(exist_ok=True)
            (tmp_path / path).write_text(content)
        return environment(tmp_path)

    return install


def collected(*words, **options):
    output = run_pytest("--collect-only", "-q", "--vc-profile=smoke", "--vc-mode=eager", *words, **options).stdout
    return [line.partition("[")[2][:-1] for line in output.splitlines() if "::" in line]


def test_a_new_file_in_the_checks_folder_is_listed_collected_and_not_required_of_old_reports(tmp_path):
    for name in ("src", "conformance", "fixtures"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("conftest.py", "pytest.ini"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "conformance" / "test_fp8_gemm.py").write_text(CHECK)
    options = {"env": environment(tmp_path / "src"), "cwd": tmp_path}
    assert ADDED in suite("list", *SMOKE, **options).stdout.split()
    assert collected("-m", "cpu and fp8_gemm", **options) == [ADDED]
    assert suite("gate", ROOT / "tests/stored/668f74a/report", "--require=smoke", **options).returncode == 0


@pytest.mark.parametrize("target", ["acme_checks", "acme_checks.test_fp8_gemm"])
def test_a_vendors_package_or_module_adds_its_cases_to_the_plan(vendor, tmp_path, target):
    env = vendor(CHECK, target=target)
    listed = suite("list", *SMOKE, env=env).stdout.split()
    assert ADDED in listed
    assert collected("-m", "cpu", env=env) == listed
    own_file = ("-p", "vllm_conformance.plugin", "acme_checks/test_fp8_gemm.py")
    assert collected("-m", "cpu", *own_file, env=env, cwd=tmp_path) == [ADDED]


@pytest.mark.parametrize(
    ("text", "file", "cause"),
    [
        (CHECK.replace('"one"', '"decode"'), "test_parity.py", "parity.decode is declared twice: in "),
        (CHECK + CHECK.replace("test_one", "test_other"), "test_own.py", "own.one is declared twice"),
        (CHECK + CHECK.replace('"one"', '"two"'), "test_own.py", "would not collect test_one"),
        (CHECK.replace("test_one", "check_one"), "test_own.py", "would not collect check_one"),
        (CHECK, "own.py", "must be called test_FAMILY.py"),
        (CHECK, "test_cuda.py", "a backend's name"),
        (CHECK.replace('"one"', '"a/b"'), "test_own.py", "is not FAMILY.NAME"),
        (CHECK.replace('"one"', '"one", needs=["loras"]'), "test_own.py", "did you mean 'lora'"),
        (CHECK.replace('"one"', '"one", setup=[features.LORA, features.ONE_LORA]'), "test_own.py", "set max_loras"),
        ("import no_such_module", "test_own.py", "'acme' (acme_checks) do not load: No module named"),
        ("", "test_own.py", "declares no check"),
    ],
)
def test_a_check_that_would_be_lost_is_refused(vendor, text, file, cause):
    result = suite("list", *SMOKE, env=vendor(text, file))
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr
