"""Features that are right one by one are right together.

In `standard`, each feature meets each other in some engine. In `release`, each three features or traits of a
model do. The name of a requirement lists its engine's features.
"""

from vllm_conformance.api import Combination, combinations, requirement

SETUPS = combinations.setups()


@requirement(
    "with",
    variants=SETUPS,
    setup=SETUPS,
    where=combinations.is_a_row,
    inside=True,
)
def test_together(engine, workloads, variant, known_triggers, run_options):
    """Unless vLLM refuses these features at boot, each MUST take effect, and a busy mix of every request field MUST be
    served right, in the requested mode and with nothing compiling. A failure names the smallest set that fails.
    """
    together = Combination(engine, workloads, known_triggers, run_options["explore"])
    together.assert_right(combinations.features_of(variant))
