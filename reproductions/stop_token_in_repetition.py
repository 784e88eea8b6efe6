"""A stop token that is also a letter may be the last of a counted repetition, so the output ends a letter short.

vLLM hands a request's stop tokens to XGrammar as below, and counts on it to rule them out until the end.
Needs only XGrammar, which vLLM installs. Exits 1 when the fault shows.
"""

import sys

import xgrammar

A, Z, END = range(3)
vocabulary = xgrammar.TokenizerInfo(["a", "z", "</s>"], stop_token_ids=[END])
matcher = xgrammar.GrammarMatcher(
    xgrammar.GrammarCompiler(vocabulary).compile_regex("[a-z]{3}"), override_stop_tokens=[Z, END]
)
matcher.accept_token(A)
matcher.accept_token(A)
mask = xgrammar.allocate_token_bitmask(1, 3)
matcher.fill_next_token_bitmask(mask)
allowed = int(mask[0, 0]) >> Z & 1
print(f"after two of three letters, the stop token is {'allowed' if allowed else 'ruled out'}")
sys.exit(allowed)
