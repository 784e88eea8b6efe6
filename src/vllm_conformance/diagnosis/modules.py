"""Looks inside the model for the first wrong module."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from vllm_conformance.core.errors import EngineFailure
from vllm_conformance.core.pooling import PoolingRun
from vllm_conformance.core.traffic import Request, Run
from vllm_conformance.diagnosis.trials import Attempt, Bench, Failed
from vllm_conformance.handles.inside import Inside
from vllm_conformance.reference.protocol import Inspection
from vllm_conformance.results.explanation import Culprit, Explanation

# The reference attends to a whole sequence at once here, in memory that grows with the square of its length.
LONGEST_INSPECTED = 9000


def look_inside(bench: Bench, attempt: Attempt, failed: Failed, explanation: Explanation, tensors: Path) -> None:
    spec, engine = attempt.spec, bench.engine(attempt)
    lengths = (len(each.prompt) + getattr(each, "max_tokens", 0) for each in attempt.batches[-1].requests)
    if "torch-layers" in spec.backend.limits.lacks:
        explanation.left = "The backend has no torch layers to look at."
    elif spec.mode.name != spec.backend.baseline:
        explanation.left = "The fault shows in compiled code only, which has no modules to look at."
    elif max(lengths) > LONGEST_INSPECTED:
        explanation.left = f"Modules are looked at in sequences of up to {LONGEST_INSPECTED} tokens only."
    else:
        bench.pool.stop()
        try:
            bench.serve(replace(attempt, batches=attempt.batches[:-1]))
            with Inside(engine).capturing() as files:
                run = bench.serve(replace(attempt, batches=attempt.batches[-1:]))
        except EngineFailure as failure:
            explanation.left = f"The engine failed while its modules were recorded. {failure}"
            return
        assert run
        scratch = [Path(engine.reference.new_folder(), tensors.name) for _ in files]
        found = [engine.reference.inspect(run, file, str(own)) for file, own in zip(files, scratch, strict=True)]
        rank = next((rank for rank, each in enumerate(found) if each.module), 0)
        explanation.error_by_layer, explanation.points = found[rank].by_layer, found[rank].points
        explanation.worst = found[rank].worst
        module = found[rank].module
        # Each rank embeds its share of the vocabulary, so their sum is wrong if they are given different tokens.
        if module and "ParallelEmbedding" in module.class_name and any(each.fed != found[0].fed for each in found):
            explanation.left = "The ranks go on from different tokens, so what is left is the sampler."
        elif module:
            tensors.parent.mkdir(parents=True, exist_ok=True)
            tensors.write_bytes(scratch[rank].read_bytes())
            explanation.culprit = Culprit(**vars(module), rank=rank)
        elif isinstance(run, PoolingRun) and found[rank].points and found[rank].worst <= 1:
            explanation.culprit = Culprit("pooler", "Pooler", "all that follows the last layer")
        elif not bench.judged(attempt, run):
            explanation.left = "The fault did not show again on a new engine, so its modules could not be judged."
        else:
            explanation.left = _what_is_left(found[rank], run, failed)


def _what_is_left(inspection: Inspection, run: Run | PoolingRun, failed: Failed) -> str:
    if not inspection.points:
        return "No module of the engine could be matched with one of Transformers."
    if inspection.worst > 1:
        return "The rows that reach the first layer are wrong, so what is left is the runner that puts them together."
    requests: list[Request] = [done.request for done in run.completions] if isinstance(run, Run) else []
    by_logprobs = any(request.logprobs for request in requests) and not failed.size > 1
    left = "the sampler" if by_logprobs else "the sampler, or the scheduler and the runner around the model"
    return f"Every module is right on its own input, at {inspection.points} points. What is left is {left}."
