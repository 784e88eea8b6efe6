pytest_plugins = ["vllm_conformance.plugin"]
# When `--vc-report DIR` names an existing folder elsewhere, pytest misses pytest.ini and collects the whole checkout.
collect_ignore = ["tests"]
