"""Known failures: the TOML files in which a vendor says what fails today, how, and why."""

from vllm_conformance.results.known.judge import Judgement, KnownFailures
from vllm_conformance.results.known.loader import load_known_failures

__all__ = ["Judgement", "KnownFailures", "load_known_failures"]
