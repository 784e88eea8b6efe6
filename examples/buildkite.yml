# Copy to .buildkite/pipeline.yml. Set SUITE_URL to the suite's git URL, ending in @<commit>.
steps:
  - label: conformance
    key: run
    agents:
      queue: hpu # machines with the device, whose python has your vLLM stack
    parallelism: 2
    command: |
      python -m pip install "git+$$SUITE_URL"
      shard=$$((BUILDKITE_PARALLEL_JOB + 1))
      vllm-conformance run --backend hpu --profile release --known-failures known-failures.toml \
        --shard "$$shard/$$BUILDKITE_PARALLEL_JOB_COUNT" --report "reports/hpu-$$shard"
    artifact_paths: reports/**/*

  - label: gate
    depends_on: run
    allow_dependency_failure: true
    command: |
      python -m pip install "git+$$SUITE_URL"
      buildkite-agent artifact download "reports/*" . --step run
      status=0
      vllm-conformance gate reports/hpu-* --require release --output reports/merged || status=$$?
      buildkite-agent annotate --context conformance < reports/merged/summary.md
      exit "$$status"
    artifact_paths: reports/merged/*
