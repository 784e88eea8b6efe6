- id: vllm-conformance-scan
  name: class-based layer dispatch
  description: Find tests on a layer's class that regional compilation would break.
  entry: vllm-conformance scan
  language: python
  types: [python]
  # One process must see all the files to follow calls between them.
  require_serial: true
