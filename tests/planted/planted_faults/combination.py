"""Faults that need two things at once."""

from planted_faults.catalogue import fault
from planted_faults.patching import RUNNER, after, around
from planted_faults.speculation import REJECTION

ROW = "combination.with-"


@fault("drafts-skip-bad-words", f"{ROW}ngram")
def drafts_skip_bad_words():
    """Bad words are not applied where drafts are verified."""
    around(f"{REJECTION}:apply_bad_words_with_drafts")(lambda *args: None)


@fault("window-forgotten-with-drafts", f"{ROW}ngram", model="mistral")
def window_forgotten_with_drafts():
    """With speculation on, attention has no sliding window."""

    @after(f"{RUNNER}.load_model")
    def _(_, runner, *args):
        for layer in runner.model.model.layers if runner.speculative_config else ():
            layer.self_attn.attn.impl.sliding_window = -1
