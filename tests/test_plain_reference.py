"""What a vendor has installed or set to speed the subject up does not reach the reference."""

import sys

import pytest
from running import environment, execute

pytest.importorskip("transformers")

AS_THE_REFERENCE = """
import vllm_conformance.reference.child.service, torch
import transformers.models.jamba.modeling_jamba, transformers.models.qwen3_next.modeling_qwen3_next
import os; assert os.environ["USE_HUB_KERNELS"] == "0"
torch.nn.functional.conv1d(torch.ones(8, 64, 500), torch.ones(64, 64, 3))
"""


def test_the_reference_takes_no_device_kernel_and_no_lower_precision(tmp_path):
    for package in ("fla", "mamba_ssm", "causal_conv1d", "kernels"):
        (tmp_path / f"{package}.py").write_text("raise SystemExit(f'{__name__} was imported')")
    tuned = environment(tmp_path, ONEDNN_DEFAULT_FPMATH_MODE="BF16", ONEDNN_VERBOSE="1", USE_HUB_KERNELS="1")
    result = execute(sys.executable, "-c", AS_THE_REFERENCE, env=tuned)
    assert result.returncode == 0, result.stderr
    assert "convolution" in result.stdout
    assert "attr-fpmath" not in result.stdout
