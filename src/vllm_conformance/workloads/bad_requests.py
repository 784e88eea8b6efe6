"""Fields that spoil a request to the completions route, by what is wrong with them."""

from __future__ import annotations

from vllm_conformance.engine.http.calls import Json

# A tokenizer may have more tokens than its model, and a model may pad its vocabulary.
FAR_OUTSIDE = 10**6


def bad_requests(vocabulary: int, max_length: int) -> dict[str, Json]:
    stranger = vocabulary + FAR_OUTSIDE
    return {
        "a token outside the vocabulary": {"prompt": [3, stranger]},
        "a negative token": {"prompt": [3, -1]},
        "an empty prompt": {"prompt": []},
        "a prompt past the limit": {"prompt": [3] * (max_length + 1)},
        "a prompt that is a table": {"prompt": {"a": 1}},
        "an unknown model": {"model": "no such model"},
        "negative max_tokens": {"max_tokens": -1},
        "min_tokens above max_tokens": {"min_tokens": 50},
        "no sample": {"n": 0},
        "a negative temperature": {"temperature": -1},
        "a temperature in words": {"temperature": "hot"},
        "top_p of 0": {"temperature": 1, "top_p": 0},
        "min_p above 1": {"temperature": 1, "min_p": 2},
        "a repetition penalty of 0": {"repetition_penalty": 0},
        "a huge seed": {"temperature": 1, "seed": 2**70},
        "too many logprobs": {"logprobs": stranger},
        "a bias outside the vocabulary": {"logit_bias": {stranger: 1}},
        "a bias on a word": {"logit_bias": {"word": 1}},
        "an allowed token outside the vocabulary": {"allowed_token_ids": [stranger]},
        "no allowed token": {"allowed_token_ids": []},
        "a broken expression": {"structured_outputs": {"regex": "(a"}},
        "a broken schema": {"structured_outputs": {"json": "{"}},
        "no choice": {"structured_outputs": {"choice": []}},
    }


def odd_requests(vocabulary: int) -> dict[str, Json]:
    """A server may serve these or refuse them."""
    stranger = vocabulary + FAR_OUTSIDE
    return {
        "a stop token outside the vocabulary": {"stop_token_ids": [stranger], "min_tokens": 2},
        "a logprob outside the vocabulary": {"logprob_token_ids": [stranger], "logprobs": 1},
        "a huge top_k": {"temperature": 1, "top_k": 2**40},
        "a tiny temperature": {"temperature": 1e-40},
        "a temperature that is no number": {"temperature": float("nan")},
        "an empty bad word": {"bad_words": [""]},
        "an empty stop string": {"stop": [""]},
    }
