"""Prints docs/requirements.md from the checks' docstrings."""

from __future__ import annotations

import ast
from itertools import groupby

from vllm_conformance.core.paths import CHECKS
from vllm_conformance.planning.requirements import PLAIN, all_requirements

HEAD = """# Requirements

Generated from `conformance/` by `python -m vllm_conformance.specification > docs/requirements.md`.
A case is `unsupported` on a backend that declares a lack of what the case needs. Each set-up costs a boot of its own.
"""


def specification() -> str:
    lines = [HEAD]
    for family, requirements in groupby(all_requirements().values(), lambda each: each.family):
        introduction = ast.get_docstring(ast.parse((CHECKS / f"test_{family}.py").read_text(encoding="utf-8")))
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
