"""PyPI's torchvision links its detection operators to CUDA, and fails to import if two of them are missing.

Image processors use none of them, so this declares those two where they did not load.
"""

import sys

SCHEMA = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"


class BeforeRegistration:
    @staticmethod
    def find_spec(name, path, target=None):
        if name == "torchvision._meta_registrations":
            import torch
            import torchvision.extension  # noqa: F401

            for operator in ("nms", "qnms"):
                if not hasattr(torch.ops.torchvision, operator):
                    torch.library.define(f"torchvision::{operator}", SCHEMA)


sys.meta_path.insert(0, BeforeRegistration)
