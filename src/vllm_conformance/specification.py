"""Prints docs/requirements.md from the checks' docstrings."""

from __future__ import annotations

from itertools import groupby

from vllm_conformance.planning.discovery import own_files
from vllm_conformance.planning.features import PLAIN
from vllm_conformance.planning.requirements import family_of

HEAD = """# Requirements

Generated from `conformance/` by `python -m vllm_conformance.specification > docs/requirements.md`.
A case is `unsupported` on a backend that declares a lack of what the case needs. Each set-up costs a boot of its own,
and a case fails if the engine accepts an option of its set-up and then ignores it. The words are explained in
[terms](terms.md).
"""


def specification() -> str:
    lines = [HEAD]
    for file in own_files():
        family, introduction, requirements = family_of(file.path), file.introduction, file.requirements
        lines += [
            f"## {family}\n\n{introduction}\n",
            "| requirement | text | needs | set-up |\n|---|---|---|---|",
        ]
        for text, group in groupby(requirements, lambda each: each.text):
            variants = list(group)
            cells = (
                "<br>".join(f"`{each.id}`" for each in variants),
                " ".join(text.split()),
                ", ".join(dict.fromkeys(need for each in variants for need in each.needs)),
                ", ".join(dict.fromkeys(each.setup.name for each in variants if each.setup != PLAIN)),
            )
            lines.append(f"| {' | '.join(cells)} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(specification(), end="")
