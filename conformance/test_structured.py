"""A constrained output satisfies its constraint, and is the best that the constraint allows.

`regex` and `jsonschema` judge it. vLLM may not accept a schema and then break it. One that it refuses is a gap.
"""

import json
from dataclasses import replace

from vllm_conformance.api import (
    FORMS,
    REFUSED,
    Constraint,
    Mistake,
    Reason,
    Request,
    Setup,
    assert_each_distributed_right,
    assert_seeds_repeat,
    assert_served_right,
    audit_replies,
    breach,
    features,
    keyword_groups,
    measure,
    require,
    require_none,
    requirement,
    ruled_out,
    tempted,
    witness,
    witness_exposes,
)

TEXT = features.TEXT
# With a grammar engine named, vLLM refuses what that one cannot enforce. By default it falls back to another.
NAMED = {
    feature.name: Setup(feature.name, reads_text=True, features=(feature,))
    for feature in (features.XGRAMMAR, features.GUIDANCE)
}
CHOICES = [
    ("tea", "tease", "teal", "sea"),
    ("a b", 'a"b', "a\\b", "a.b", "a|b"),
    ("é", "€", "è", "éa"),
    ("1", "10", "25"),
]
EXPRESSIONS = ["[a-e]{3,6}[0-9]?", "(ab|cd)+[x-z]", r"[0-9]{2}-(é|€|e)\.[a-z]{0,4}", '"[a-t ]{1,8}"(,[0-9]){0,2}']
LETTERS = Constraint.regex("[a-t]{4,}")
RECORD = Constraint.schema(
    {
        "type": "object",
        "properties": {"name": {"type": "string"}, "tags": {"type": "array", "items": {"enum": [1, 2, "a"]}}},
        "required": ["name", "tags"],
        "additionalProperties": False,
    },
    r'\{"name":"[a-z]{0,20}","tags":\[(?:(?:[12]|"a")(?:,(?:[12]|"a"))*)?\]\}',
)
DRAWN_DOCUMENTS = 6


def free_running(texts, constraint, **settings):
    """The model knows nothing of the constraint, so left to itself it would break it at once."""
    texts.require_any_text()
    return Request(
        texts.tokens(4), **{"max_tokens": 16, "ignore_eos": False, "structured_outputs": constraint} | settings
    )


def breach_of(done, vocabulary):
    if done.finish_reason == "stop" and done.request.structured_outputs and not done.request.stop:
        written = vocabulary.raw(done.tokens[:-1], skip_specials=False)
        if cause := breach(done.request.structured_outputs, written):
            return f"{written.decode(errors='replace')!r:.200} breaks {done.request.structured_outputs.given}: {cause}"
    return None


def assert_constrained(audit, texts):
    broken = {
        cause: str(*entry.completion.request.structured_outputs.parameters().values())
        for entry in audit
        if (cause := breach_of(entry.completion, texts.vocabulary))
    }
    require(not broken, "An output breaks its constraint.", *[*broken][:3], culprits=broken.values())
    assert_served_right(audit)
    assert_each_distributed_right(audit)
    witness_exposes(audit, [Mistake.NO_PROCESSING])


def serve_beside_others(engine, reference, texts, requests):
    """Every third row is unconstrained, and rows come and go, so that a mask in the wrong row shows."""
    rows = []
    for index, request in enumerate(requests):
        rows += [Request(texts.tokens(3), 3 + index % 9)] if index % 2 == 0 else []
        rows.append(request)
    run = engine.generate([replace(request, arrives=row // 3) for row, request in enumerate(rows)])
    audit = reference.audit(run, [Mistake.NO_PROCESSING])
    assert_constrained(audit, texts)
    return [entry for entry in audit if entry.completion.request.structured_outputs]


@requirement("choice", setup=TEXT)
def test_choice(engine, reference, texts):
    """The output MUST be one of the choices, and each token the best that leads to one."""
    requests = [free_running(texts, Constraint.choice(*choices)) for choices in CHOICES * 6]
    audit = serve_beside_others(engine, reference, texts, requests)
    witness("several choices were made", len({entry.completion.tokens for entry in audit}) > len(CHOICES))


@requirement("regex", setup=TEXT)
def test_regex(engine, reference, texts):
    """The output MUST match the expression, and each token MUST be the best that can still lead to a match."""
    constraints = list(map(Constraint.regex, EXPRESSIONS))
    requests = [free_running(texts, constraint) for constraint in constraints * 4]
    requests += [tempted(texts, constraint, lure) for constraint in constraints for lure in ("$", "a", "9")]
    audit = serve_beside_others(engine, reference, texts, requests)
    witness("outputs came to their end", any(entry.completion.finish_reason == "stop" for entry in audit))


def assert_keywords_hold(engine, reference, workloads, texts, group):
    # vLLM settles on a grammar engine at its first constraint, and a server's first is seldom an unusual one.
    assert_served_right(reference.audit(engine.generate([tempted(texts, RECORD, "a", max_tokens=3)])))
    rows = []
    for keyword in keyword_groups()[group]:
        for place, constraint in keyword.places():
            rows += [(keyword.name, place, tempted(texts, constraint, lure)) for lure in keyword.lures]
            drawn = DRAWN_DOCUMENTS * workloads.scale if keyword.drawn and place == "alone" else 0
            rows += [(keyword.name, "drawn", tempted(texts, constraint, temperature=1.5)) for _ in range(drawn)]
    run = engine.generate([request for *_, request in rows])
    broken, finished, refused = {}, set(), set()
    for (name, place, _), done in zip(rows, run.completions, strict=True):
        if cause := breach_of(done, texts.vocabulary):
            broken.setdefault(name, f"With {name} ({place}): {cause}.")
        (refused if done.finish_reason == REFUSED else finished if done.finish_reason == "stop" else set()).add(name)
    require_none(broken, "An accepted schema was broken", *broken.values())
    served = tuple(done for done in run.completions if done.finish_reason != REFUSED)
    measure("documents", len(served))
    if served:
        assert_constrained(reference.audit(replace(run, completions=served), [Mistake.NO_PROCESSING]), texts)
    witness("each keyword was refused or gave a whole document", finished | refused == {name for name, *_ in rows})
    if refused:
        what = f"schemas with {', '.join(sorted(refused))}"
        raise ruled_out(
            Reason.REFUSED, what, f"The {len(served)} documents that it served are right.", culprits=refused
        )


@requirement("schema", variants=keyword_groups(), setup=TEXT)
def test_schema(engine, reference, workloads, texts, variant):
    """A schema that is accepted MUST be satisfied, however the model is biased toward breaking it."""
    assert_keywords_hold(engine, reference, workloads, texts, variant)


NAMED_VARIANTS = {f"{name}-{group}": setup for name, setup in NAMED.items() for group in keyword_groups()}


@requirement(
    "schema",
    variants=NAMED_VARIANTS,
    setup=NAMED_VARIANTS,
    where=lambda scope: scope.mode.name == (scope.backend.baseline or scope.backend.default_mode),
)
def test_schema_with_named_engine(engine, reference, workloads, texts, variant):
    """The same MUST hold when `structured_outputs_config.backend` names the grammar engine."""
    assert_keywords_hold(engine, reference, workloads, texts, variant.partition("-")[2])


@requirement("stop-tokens", setup=TEXT)
def test_stop_tokens(engine, reference, texts):
    """A stop token MUST NOT end the output before its constraint is satisfied, however it is favoured."""
    texts.require_any_text()
    specials = sorted(texts.vocabulary.specials - {texts.vocabulary.eos})[:1]
    requests = []
    for stop in (*texts.vocabulary.spelling("z"), *specials):
        for constraint in (Constraint.schema({"type": "string"}, '"[a-y]*"'), RECORD, Constraint.regex("[a-z<]{3}")):
            request = tempted(texts, constraint, '"', stop_token_ids=(stop,))
            requests.append(replace(request, logit_bias={**{t: b - 12 for t, b in request.logit_bias}, stop: 100.0}))
    audit = serve_beside_others(engine, reference, texts, requests)
    witness("a stop token ended an output", any(entry.completion.finish_reason == "stop" for entry in audit))


def other_fields(workloads, texts):
    letters = texts.vocabulary.spelling("abcdefgh")
    eos, hot = texts.vocabulary.eos, {"temperature": 2.0}
    fields = [
        hot,
        *({**hot, **own} for own in ({"top_k": 2}, {"top_p": 0.1}, {"min_p": 0.7}, {"n": 3})),
        {"repetition_penalty": 0.6},
        {"presence_penalty": -2.0},
        {"frequency_penalty": -2.0},
        {"logit_bias": {letters[0]: 4.0, texts.vocabulary.ids[b"z"]: 100.0}},
        {"logit_bias": {eos: 100.0}, "min_tokens": 9},
        {"logit_bias": {eos: 8.0}, "ignore_eos": True},
        *texts.banning("a", "b"),
        {"logit_bias": {letters[0]: 100.0}, "stop": (letters[:1] * 3,)},
        {"max_tokens": 1},
        {"abort_after": 3},
        workloads.logprobs(prompt=True),
    ]
    return fields + (
        [{"allowed_token_ids": (*letters, *texts.vocabulary.spelling("xyz"))}]
        if workloads.allows("allowed-token-ids")
        else []
    )


@requirement("fields", setup=TEXT)
def test_fields(engine, reference, workloads, texts):
    """A constraint MUST hold together with each other field of a request, and that field with it."""
    texts.require_any_text()
    for form in FORMS:
        rows = [workloads.logprobs(form) | own for own in other_fields(workloads, texts)]
        serve_beside_others(engine, reference, texts, [free_running(texts, LETTERS, **own) for own in rows * 2])
    if workloads.allows("seeds"):
        seeded = [free_running(texts, LETTERS, max_tokens=6, temperature=1.0, seed=seed) for seed in range(16)]
        assert_seeds_repeat(*(reference.audit(engine.generate(seeded, draw=draw)) for draw in (1, 2)))


@requirement("server", variants=["completions", "chat"], setup=features.SERVER)
def test_server(server, reference, texts, variant):
    """A constraint MUST hold through the server, as `structured_outputs` and as `response_format`, streamed or not."""
    as_format = {"type": "json_schema", "json_schema": {"name": "record", "schema": json.loads(RECORD.given)}}
    any_object = Constraint.schema({"type": "object"}, r"\{\}")
    rows = [(free_running(texts, Constraint.choice(*choices)), {}) for choices in CHOICES]
    rows += [(free_running(texts, Constraint.regex(pattern)), {}) for pattern in EXPRESSIONS]
    rows += [(tempted(texts, RECORD, "a"), {}), (tempted(texts, RECORD, "a"), {"response_format": as_format})]
    rows += [(tempted(texts, any_object, "}"), {"response_format": {"type": "json_object"}})]
    calls = []
    for stream in (False, True):
        for request, options in rows:
            call = texts.call(variant, 4, 6, stream)
            constrained = replace(call, request=replace(request, prompt=call.request.prompt))
            calls += [call, constrained.with_options(**options, **({"structured_outputs": None} if options else {}))]
    assert_constrained(audit_replies(server.send(calls), reference, [Mistake.NO_PROCESSING]), texts)
