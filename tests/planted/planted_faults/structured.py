"""Constraints that are enforced too loosely, too tightly, or on the wrong request."""

import json

from planted_faults.catalogue import fault, variant
from planted_faults.patching import after, around, before

APPLY_MASK = "vllm.v1.worker.gpu_model_runner:apply_grammar_bitmask"
XGRAMMAR = "vllm.v1.structured_output.backend_xgrammar"
# For each group of schemas, a keyword to lose, and the engines under which vLLM itself is right about that group.
EVERY_ENGINE = ("", "xgrammar-", "guidance-")
LOST = {
    "values": ("const", EVERY_ENGINE),
    "strings": ("maxLength", EVERY_ENGINE),
    "bounded-patterns": ("minLength", EVERY_ENGINE[1:]),
    "ranges": ("exclusiveMaximum", EVERY_ENGINE),
    "multiples": ("multipleOf", EVERY_ENGINE),
    "arrays": ("maxItems", EVERY_ENGINE),
    "array-contents": ("uniqueItems", EVERY_ENGINE),
    "objects": ("required", EVERY_ENGINE),
    "object-names": ("propertyNames", EVERY_ENGINE),
    "unions": ("allOf", EVERY_ENGINE),
    "intersections": ("maximum", EVERY_ENGINE[2:]),
    "conditions": ("not", EVERY_ENGINE[2:]),
    "untyped": ("properties", EVERY_ENGINE[2:]),
}


def keyword_lost(keyword):
    """One keyword is lost on the way from a schema to its grammar."""

    def without(table):
        return {name: value for name, value in table.items() if name != keyword}

    @before("vllm.sampling_params:SamplingParams._validate_structured_outputs")
    def _(params, *args):
        constraint = params.structured_outputs
        # The schema that the checks begin with is spared, so that the keyword's own must show the fault.
        if constraint and constraint.json and "tags" not in str(constraint.json):
            constraint.json = json.loads(json.dumps(constraint.json), object_hook=without) or {"type": "string"}


for group, (keyword, engines) in LOST.items():
    variant(f"schema-loses-{keyword}", keyword, *(f"structured.schema-{each}{group}" for each in engines))(keyword_lost)


@fault("mask-in-the-wrong-row", "structured.choice", "structured.regex")
def mask_in_the_wrong_row():
    """The masks are laid over the first rows of the batch, whichever requests those hold."""

    @around(APPLY_MASK)
    def _(original, scheduled, grammars, batch, logits):
        grammars.structured_output_request_ids = batch.req_ids[: len(grammars.structured_output_request_ids)]
        return original(scheduled, grammars, batch, logits)


@fault("mask-forbids-long-tokens", "structured.regex", "structured.fields")
def mask_forbids_long_tokens():
    """The mask's last words are never filled, so every output is valid and some are not the best."""

    @after(f"{XGRAMMAR}:XgrammarGrammar.fill_bitmask")
    def _(_, grammar, bitmask, row):
        bitmask[row, 9:] = 0


@fault("mask-skipped-with-penalties", "structured.fields", mode="compile")
def mask_skipped_with_penalties():
    """A batch with penalties takes a path that has no mask."""

    @around(APPLY_MASK)
    def _(original, scheduled, grammars, batch, logits):
        return original(scheduled, grammars, batch, logits) if batch.no_penalties else None


@fault("grammar-unaware-of-stop-tokens", "structured.stop-tokens", public_case="42403")
def grammar_unaware_of_stop_tokens():
    """The grammar knows only the tokenizer's end, so a request's own stop token is ordinary text to it."""

    @around(f"{XGRAMMAR}:XgrammarBackend.compile_grammar")
    def _(original, backend, kind, spec, **kwargs):
        return original(backend, kind, spec)
