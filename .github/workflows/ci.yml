name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      matrix:
        tests: [not slow, slow]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # Most of a first run goes on compiling kernels, which are kept by their source.
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/onnxfuse
            ~/.triton/cache
          key: kernels-${{ strategy.job-index }}-${{ github.sha }}
          restore-keys: kernels-${{ strategy.job-index }}-
      - run: .ci/run -m "${{ matrix.tests }}"
