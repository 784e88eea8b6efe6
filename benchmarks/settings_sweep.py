"""Moves every setting that changes Transformers' output, for each text architecture, and asks vLLM.

python benchmarks/settings_sweep.py FILE [MODEL_TYPE...]

FILE keeps the findings, so that a stopped run goes on. Architectures with a built-in recipe are left to the profiles.
"""

import argparse
import contextlib
import io
import json
import sys
import tempfile
from functools import cache, reduce
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from settings_experiment import left_at_default, moved

from vllm_conformance import cli
from vllm_conformance.engine.environment import base_environment
from vllm_conformance.models.catalogue import built_in_models, find_model
from vllm_conformance.models.child import configs, shrinking
from vllm_conformance.models.recipes import Model, Recipe
from vllm_conformance.planning.registry import architectures
from vllm_conformance.pool.host import Host
from vllm_conformance.results.reader import read_report

OUTCOMES = {"pass": "followed", "unsupported": "refused", "fail": "not followed", "error": "not judged"}


def spelt_out(model_type):
    """The shrunk model as a recipe that states every key, so that one can be moved."""
    shrunk = find_model(f"tiny:{model_type}").recipe
    config = configs.build_config(shrunk)
    values, known = shrinking.stated(config), shrinking.parameters(type(config))
    extra = {name: value for name, value in values.items() if name not in known}
    stated = {name: values[name] for name in known & values.keys()}
    return Recipe(model_type, stated, engine=shrunk.engine, extra_config=extra)


def outcome(recipe):
    model = Model("moved", "moved", recipe, moves_settings=True)
    with (
        tempfile.TemporaryDirectory() as report,
        mock.patch.dict(built_in_models(), moved=model),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        cli.main(
            [
                "run",
                "--backend=cpu",
                "--model=moved",
                "--mode=eager",
                "--check=parity.prompt",
                "--no-shipped-failures",
                "--report",
                report,
            ]
        )
        [case] = read_report(report).cases
    return OUTCOMES.get(case["status"], "crashes")


def findings(model_type):
    """What became of each setting. They are moved together, and halved until each that fails stands alone."""
    recipe = spelt_out(model_type)
    if outcome(recipe) != "followed":
        return {}
    values = {path: value for path, (_, value) in left_at_default({model_type: recipe}).items()}

    @cache
    def tried(paths):
        try:
            return outcome(reduce(lambda base, path: moved(base, path, values[path]), paths, recipe))
        except Exception:  # Transformers takes each value, and not these together.
            return "not judged"

    def sorted_out(paths):
        if len(paths) <= 1 or tried(paths) == "followed":
            return {f"{'.'.join(path)}={values[path]}": tried(paths) for path in paths}
        return sorted_out(paths[: len(paths) // 2]) | sorted_out(paths[len(paths) // 2 :])

    # Few models take another activation, so that would cost every model a search.
    activations = tuple(path for path in values if isinstance(values[path], str))
    return sorted_out(activations) | sorted_out(tuple(path for path in values if path not in activations))


def print_table(found):
    print("| model type | followed | refused | not followed | crashes | not judged |\n" + "|---" * 6 + "|")
    for model_type, settings in sorted(found.items()):
        by = {each: [name for name, met in settings.items() if met == each] for each in (*OUTCOMES.values(), "crashes")}
        named = (", ".join(f"`{name}`" for name in by[each]) for each in ("not followed", "crashes", "not judged"))
        print(f"| {model_type} | {len(by['followed'])} | {len(by['refused'])} | {' | '.join(named)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("types", nargs="*", metavar="MODEL_TYPE")
    arguments = parser.parse_args()
    found = json.loads(arguments.file.read_text()) if arguments.file.exists() else {}
    shared = (each for each in architectures() if not (each.has_towers or each.pooling or each.guessed_config))
    left_out = {"", *found} | {model.recipe.model_type for model in built_in_models().values()}
    with Host.shared(base_environment(1)):
        for model_type in arguments.types or sorted({each.model_type for each in shared} - left_out):
            found[model_type] = findings(model_type)
            print(model_type, found[model_type], file=sys.stderr, flush=True)
            arguments.file.write_text(json.dumps(found))
    print_table(found)


if __name__ == "__main__":
    main()
