"""A model still runs its layers once each is hidden inside a torch.compile wrapper."""

from itertools import zip_longest
from pathlib import Path

from vllm_conformance.api import Setup, Stage, measure, require, requirement, scan_paths, witness

# The check wraps the layers itself, between two passes of one engine.
UNWRAPPED = Setup("unwrapped", borrowed=True)
# Relative; a backend whose own passes differ gets this multiple of that difference.
SAME_OUTPUT = 1e-6
REPEAT_MULTIPLE = 4


@requirement(
    "layers",
    setup=UNWRAPPED,
    stage=Stage.ENDS_ENGINE,
    needs=["torch-layers"],
    inside=True,
    where=lambda scope: bool(scope.mode.regional),
)
def test_layers(engine, workloads):
    """Wrapped as Gaudi's regional compilation wraps them, all layers MUST run, in order, with the same output."""
    assert_wrapping_changes_nothing(engine.inside.try_wrapping(workloads.request(20, 3)))


@requirement(
    "vision-tower",
    setup=UNWRAPPED,
    stage=Stage.ENDS_ENGINE,
    needs=["torch-layers"],
    inside=True,
    where=lambda scope: bool(scope.mode.regional) and "vision" in scope.model.kinds,
)
def test_vision_tower(engine, pictures):
    """Wrapped in the same way, all layers of a vision tower MUST run, in order, with the same output."""
    trial = engine.inside.try_wrapping(pictures.request(4, pictures.new(), 3, max_tokens=2, logprobs=None))
    assert_wrapping_changes_nothing(trial)
    witness("two lists of layers ran", len({call.name.rpartition(".")[0] for call in trial.plain}) > 1)


def assert_wrapping_changes_nothing(trial):
    witness("the unwrapped model ran layers from a list", trial.plain)
    limit = max(SAME_OUTPUT, REPEAT_MULTIPLE * max(call.distance for call in trial.plain))
    witness("two unwrapped passes agree well enough for a wrong output to show", limit < 1)
    measure("layer calls", len(trial.plain))
    lines = [f"The wrapped pass takes another turn at {line}" for line in trial.lines]
    place = trial.raised.origin.place if trial.raised else ""

    for expected, got in zip_longest(trial.plain, trial.wrapped):
        if got is None and trial.raised:
            fault = f"it raised before {expected.name} finished. {trial.raised}"
        elif expected is None:
            fault = f"{got.name} ran once too often."
        elif got is None or got.name != expected.name:
            fault = f"{expected.name} was skipped or came out of turn."
        elif not got.distance <= limit:
            fault = f"the output of {got.name} moved by {got.distance:.3g} of its size; the limit is {limit:.3g}."
        else:
            continue
        require(
            False,
            "Wrapping the layers changes what the model runs.",
            f"The model's code is wrong: {fault}",
            *lines,
            place=place,
        )
    require(
        not trial.raised and (trial.same_tokens or limit > SAME_OUTPUT),
        "Wrapping the layers changes what the model runs.",
        f"The model's code is wrong after its last layer: {trial.raised or 'it gave other tokens.'}",
        *lines,
        place=place,
    )


def once_a_backend(scope):
    """`installed-source` covers the source of the other models."""
    return bool(scope.mode.regional) and scope.model.name == "llama"


@requirement("source", where=once_a_backend, needs=["torch-layers"], inside=True)
def test_source(engine):
    """The code that serves the model, be it vLLM's, a plugin's or Transformers', MUST NOT test a layer's class."""
    engine.inside.require_model()
    assert_no_class_test(map(Path, engine.facts.ranks[0].model_files))


@requirement("installed-source", where=once_a_backend, inside=True)
def test_installed_source(engine):
    """The models of the installed vLLM and its platform plugin MUST NOT test the class of a wrapped layer."""
    assert_no_class_test(engine.inside.model_sources)


def assert_no_class_test(paths):
    result = scan_paths(paths)
    measure("files", result.files)
    places = [finding.path.as_posix().rpartition("/models/") for finding in result.findings]
    require(
        not places,
        f"Model source tests the class of a layer in: {', '.join(sorted({file for *_, file in places}))}.",
        *map(str, result.findings),
        # With their packages, which tell vLLM's files from a plugin's.
        culprits=(f"{Path(folder.removesuffix('/model_executor')).name}/{file}" for folder, _, file in places),
    )
    witness(f"all model source was read; not {result.unreadable}", result.files and not result.unreadable)
