"""The numbered revisions of the profiles' case lists, so that an old report is held to the list of its day."""

from __future__ import annotations

from functools import cache

import msgspec

from vllm_conformance.core.cases import CaseId
from vllm_conformance.core.documents import tomllib
from vllm_conformance.core.errors import UsageError
from vllm_conformance.core.paths import FIXTURES
from vllm_conformance.models.catalogue import built_in_models
from vllm_conformance.planning.plan import whole_profile


class Revision(msgspec.Struct, forbid_unknown_fields=True):
    """What it adds to the revision before it."""

    models: frozenset[str] = frozenset()
    requirements: frozenset[str] = frozenset()
    variants: frozenset[str] = frozenset()
    # Requirements of earlier revisions that join the smoke profile.
    smoke: frozenset[str] = frozenset()


@cache
def revisions() -> list[Revision]:
    tables = tomllib.loads((FIXTURES / "revisions.toml").read_text(encoding="utf-8"))["revision"]
    return msgspec.convert(tables, list[Revision])


def current_revision() -> int:
    return len(revisions())


def required_cases(backend: str, profile: str, revision: int) -> list[str]:
    """Checks that a vendor adds are in no revision, so the list does not depend on what is installed."""
    if revision > current_revision():
        raise UsageError(
            f"the report was run with revision {revision} of the profiles, and this vllm-conformance knows "
            f"revisions up to {current_revision()}; a newer revision needs a newer vllm-conformance"
        )
    included = revisions()[:revision]
    requirements = {name for each in included for name in each.requirements}
    if profile == "smoke":
        requirements -= {name for each in revisions()[revision:] for name in each.smoke}
    later_models = built_in_models().keys() - {name for each in included for name in each.models}
    ids = map(CaseId.parse, whole_profile(backend, profile))
    later_variants = {name for each in revisions()[revision:] for name in each.variants}
    return [
        str(id)
        for id in ids
        if id.requirement in requirements
        and id.model not in later_models
        and id.mode.partition("+")[2] not in later_variants
    ]
