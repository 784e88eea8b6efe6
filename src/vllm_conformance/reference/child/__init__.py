"""What runs in the reference's process, which never imports vLLM. Nothing that speeds the subject up may act here."""

import os
import sys

# Transformers prefers these wherever they are installed. Their kernels need a device, and the last downloads its own.
sys.modules.update(dict.fromkeys(("fla", "mamba_ssm", "causal_conv1d", "kernels")))  # type: ignore[arg-type]
# Newer releases load kernels unless they are told not to, and fail if they then find none.
os.environ["USE_HUB_KERNELS"] = "0"
# Tuning guides for CPUs set this to BF16, and oneDNN then rounds the factors of fp32 products.
os.environ.update(ONEDNN_DEFAULT_FPMATH_MODE="STRICT", DNNL_DEFAULT_FPMATH_MODE="STRICT")
