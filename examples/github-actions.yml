# Copy to .github/workflows/. Set the repository variable SUITE_URL to the suite's git URL, ending in @<commit>.
name: vLLM conformance

on:
  workflow_dispatch:
  schedule:
    - cron: "0 2 * * *"

permissions:
  contents: read

env:
  SUITE_URL: ${{ vars.SUITE_URL }}

jobs:
  run:
    runs-on: self-hosted # a machine with the device, whose python has your vLLM stack
    timeout-minutes: 1440 # GitHub would end the job after six hours
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2]
    env:
      SHARD: ${{ matrix.shard }}
    steps:
      - uses: actions/checkout@v4 # for your known-failures.toml
      - run: python -m pip install "git+$SUITE_URL"
      - run: >-
          vllm-conformance run --backend hpu --profile release --known-failures known-failures.toml
          --shard "$SHARD/2" --report "reports/hpu-$SHARD"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: hpu-${{ matrix.shard }}
          path: reports/hpu-${{ matrix.shard }}
          overwrite: true

  gate:
    needs: run
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install "git+$SUITE_URL"
      - uses: actions/download-artifact@v4
        with:
          pattern: hpu-*
          path: reports
      - run: vllm-conformance gate reports/hpu-* --require release --output reports/merged
      - run: cat reports/merged/summary.md >> "$GITHUB_STEP_SUMMARY"
        if: ${{ !cancelled() }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: conformance
          path: reports
          overwrite: true
