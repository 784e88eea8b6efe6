"""Builds and loads the device, and gives it Gaudi's ways where vllm-gaudi relies on them."""

from functools import partial
from pathlib import Path

import torch
from filelock import FileLock
from torch.utils import cpp_extension

from vllm_conformance.core.paths import cache_root

_ATEN = torch.library.Library("aten", "IMPL")


def load():
    folder = cache_root() / "rehearsal" / f"hpu-torch-{torch.__version__}"
    folder.mkdir(parents=True, exist_ok=True)
    source = Path(__file__).with_name("device.cpp")
    copy = folder / source.name
    with FileLock(folder / "building"):
        # Built from a copy, so that several checkouts share one build.
        if not copy.exists() or copy.read_bytes() != source.read_bytes():
            copy.write_bytes(source.read_bytes())
        cpp_extension.load("device", [str(copy)], ["-O1"], build_directory=str(folder), is_python_module=False)
    for kernel in (index_select, index_copy_, index_reduce_, one_hot, _to_copy):
        _ATEN.impl(kernel.__name__, kernel, "HPU")
    for product in (torch.mm, torch.bmm):
        _ATEN.impl(product.__name__, partial(_in_fp32, product), "HPU")
        _ATEN.impl(f"{product.__name__}.out", partial(_in_fp32, product), "HPU")


def _in_fp32(product, left, right, out=None):
    """As the card accumulates. It is also many times quicker on a host without 16-bit arithmetic."""
    exact = product(left.cpu().float(), right.cpu().float())
    return exact.to(left.dtype).to(left.device) if out is None else out.resize_(exact.shape).copy_(exact)


def _along(tensor, dim, index):
    return (*[slice(None)] * (dim % tensor.dim()), index)


# The plugin pads indices with -1, which the card takes and the CPU's kernels refuse.
def index_select(tensor, dim, index):
    return tensor[_along(tensor, dim, index.flatten())].contiguous()


def index_copy_(tensor, dim, index, source):
    tensor[_along(tensor, dim, index)] = source.to(tensor.dtype)
    return tensor


def index_reduce_(tensor, dim, index, source, reduce, include_self=True):
    wrapped = index.cpu().long() % tensor.shape[dim]
    return tensor.copy_(tensor.cpu().index_reduce_(dim, wrapped, source.cpu(), reduce, include_self=include_self))


def one_hot(classes, num_classes):
    return (classes.unsqueeze(-1) == torch.arange(num_classes, device=classes.device)).long()


def _to_copy(tensor, dtype=None, device=None, memory_format=None, **_):
    """torch's own would pin the target of a copy that does not block."""
    layout = memory_format or torch.preserve_format
    return torch.empty_like(tensor, dtype=dtype, device=device, memory_format=layout).copy_(tensor)
