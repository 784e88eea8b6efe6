pytest_plugins = ["vllm_conformance.plugin"]
