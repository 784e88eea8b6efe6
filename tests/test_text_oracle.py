"""The rules for text, streams, grammars and stalls, on examples that are worked out by hand."""

import contextlib

import numpy as np
import pytest
import regex

from vllm_conformance.core.errors import Nonconformance
from vllm_conformance.core.traffic import Completion, Constraint, Request
from vllm_conformance.engine.http.calls import Call, Reply
from vllm_conformance.engine.http.client import Unrest
from vllm_conformance.engine.http.routes import ROUTES
from vllm_conformance.models.vocabulary import Vocabulary
from vllm_conformance.oracle.grammar import allowed, breach
from vllm_conformance.oracle.replies import assert_stream_joins
from vllm_conformance.oracle.stalls import Timing, assert_no_stall
from vllm_conformance.oracle.text import due_ending, is_text_of
from vllm_conformance.workloads.schemas import keyword_groups

EOS, AB = 256, 257
BYTES = Vocabulary((*(bytes([byte]) for byte in range(256)), b"</s>", b"ab"), frozenset([EOS]), EOS, False)
KEYWORDS = {keyword.name: keyword for group in keyword_groups().values() for keyword in group}


def completion(tokens, **settings):
    return Completion(Request((1,), 9, ignore_eos=False, **settings), 0, tuple(tokens), None)


@pytest.mark.parametrize(
    ("tokens", "options", "settings", "due"),
    [
        (b"xyz", {"stop": ["yz"]}, {}, (3, "yz", "x")),
        (b"xyz", {"stop": ["yz"], "include_stop_str_in_output": True}, {}, (3, "yz", "xyz")),
        ([120, AB], {"stop": ["b", "a"]}, {}, (2, "a", "x")),
        (b"xyzy", {"stop": ["y"]}, {"min_tokens": 2}, (4, "y", "xyz")),
        ("x€".encode(), {"stop": ["€"]}, {}, (4, "€", "x")),
        (b"xyz", {}, {"stop_token_ids": [121]}, (2, 121, "x")),
        ([120, EOS], {}, {}, (2, None, "x")),
    ],
)
def test_where_an_output_ends(tokens, options, settings, due):
    ending = due_ending(completion(tokens, **settings), options, BYTES, [EOS])
    assert (ending.length, ending.stop_reason, BYTES.text(ending.spoken)[: ending.cut]) == due


@pytest.mark.parametrize(
    ("raw", "text", "right"),
    [
        ("x€".encode(), "x€", True),
        ("x€".encode(), "x\ufffd\ufffd\ufffd", False),
        ("x€".encode(), "x", False),
        ("x€".encode()[:-1], "x", True),
        (b"x\xffy", "x\ufffdy", True),
        (b"x\xffy", "x\ufffd", False),
    ],
)
def test_the_text_of_tokens(raw, text, right):
    assert is_text_of(text, tuple(raw), BYTES) is right


@pytest.mark.parametrize(("lacking", "spells"), [(b"\x04\xc0\xf1\xf2", True), (b"\xf0", False), (b"\n", False)])
def test_a_tokenizer_may_lack_the_bytes_that_no_text_needs(lacking, spells):
    pieces = tuple(bytes([byte]) for byte in range(256) if byte not in lacking)
    assert Vocabulary(pieces, frozenset(), None, False).spells_any_text is spells


def test_a_stream_joins_by_choice_and_the_first_difference_is_named():
    events = [
        {"id": "a", "choices": [{"index": 1, "delta": {"role": "assistant", "content": "x"}, "token_ids": [1]}]},
        {"choices": [{"index": 0, "delta": {"content": "q"}, "finish_reason": "stop"}]},
        {"choices": [{"index": 1, "delta": {"content": "y"}, "token_ids": [2], "finish_reason": "length"}]},
        {"choices": [], "usage": {"total_tokens": 3}},
    ]
    call = Call(Request((1,), 2), "chat")
    stream = Reply(call, 200, ROUTES["chat"].join(events), events)
    second = {
        "index": 1,
        "message": {"role": "assistant", "content": "xy"},
        "token_ids": [1, 2],
        "finish_reason": "length",
    }
    whole = {
        "id": "b",
        "usage": {"total_tokens": 3},
        "choices": [{"index": 0, "message": {"content": "q"}, "finish_reason": "stop"}, second],
    }
    assert_stream_joins(stream, Reply(call, 200, whole))
    second["stop_reason"] = 0
    with pytest.raises(Nonconformance, match=r"choices\[1\].stop_reason is None, and the whole answer has 0"):
        assert_stream_joins(stream, Reply(call, 200, whole))


def test_a_choice_allows_any_spelling_and_demands_one_only_where_the_text_is_open():
    masks = allowed(completion([*b"ab", EOS], structured_outputs=Constraint.choice("ab", "abc", "d")), BYTES, [EOS])
    assert [set(np.flatnonzero(row)) for row in masks.possible] == [{97, 100, AB}, {98}, {99, EOS}]
    assert [set(np.flatnonzero(row)) for row in masks.sure] == [{97, 100, AB}, set(), {99, EOS}]


@pytest.mark.parametrize("name", KEYWORDS)
def test_a_keywords_pattern_matches_only_documents_of_its_schema(name):
    random = np.random.default_rng(0)
    for place, constraint in KEYWORDS[name].places():
        pattern = regex.compile(constraint.pattern.encode())
        for _ in range(4):
            written = b""
            while not (pattern.fullmatch(written) and random.random() < 0.7):
                longer = [written + bytes([byte]) for byte in range(33, 127)]
                if viable := [each for each in longer if pattern.fullmatch(each, partial=True)]:
                    written = viable[random.integers(len(viable))]
            assert breach(constraint, written) is None, (place, written)


@pytest.mark.parametrize(
    ("first", "unrest", "hiccup", "stalls"),
    [
        (0.3, Unrest(0, 0, 1), 0, False),
        (0.5, Unrest(0, 0, 1), 0, True),
        (0.5, Unrest(0, 0.5, 1), 0, True),  # It blocked the server's front end.
        (0.5, Unrest(0, 0.5, 1), 0.4, False),
        (0.5, Unrest(0.4, 0, 1), 0, False),
        (0.5, Unrest(0, 0, 3), 0, False),
        (5, Unrest(0.4, 0, 3), 0.4, True),
    ],
)
def test_a_slow_first_request_is_a_stall_unless_the_hosts_explain_it(first, unrest, hiccup, stalls):
    repeats = [
        (Reply(None, seconds=seconds), Unrest(0, pause, 1)) for seconds, pause in ((0.04, 0), (0.05, 0), (9, hiccup))
    ]
    timings = [Timing.of("it", [(Reply(None, seconds=first), unrest), *repeats])]
    with pytest.raises(Nonconformance) if stalls else contextlib.nullcontext():
        assert_no_stall(timings, timings, "It stalled.")
