"""Find dispatch on a layer's class that wrapping the layer in `torch.compile` would break."""

from .result import Finding, ScanResult, Unreadable
from .scanner import scan_paths

__all__ = ["Finding", "ScanResult", "Unreadable", "scan_paths"]
