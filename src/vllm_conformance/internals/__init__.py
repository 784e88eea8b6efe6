"""The only folder that touches vLLM's names, and that knows how its releases differ.

`drift` reads this folder to learn which names the suite needs. So give vLLM's objects their classes in annotations, and
reach for a name that some releases lack through `getattr`, `hasattr` or `contextlib.suppress`.
"""
