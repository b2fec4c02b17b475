# Checks a model on a runner without a GPU. Copy it to .github/workflows/ in the model's repository.
name: Verify the model

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  MODEL: model.onnx
  ONNXFUSE_CACHE: ${{ github.workspace }}/.onnxfuse-cache

jobs:
  verify:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          lfs: true
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      # Set this repository variable to where onnxfuse comes from: git+URL@COMMIT, or a wheel's URL.
      - name: Install onnxfuse
        env:
          SOURCE: ${{ vars.ONNXFUSE_SOURCE }}
        run: pip install "onnxfuse[cuda13] @ $SOURCE"

      - name: Keep compiled kernels
        uses: actions/cache@v4
        with:
          path: ${{ env.ONNXFUSE_CACHE }}
          key: onnxfuse-${{ vars.ONNXFUSE_SOURCE }}-${{ hashFiles(env.MODEL) }}
          restore-keys: onnxfuse-

      - name: Optimize
        run: |
          onnxfuse optimize "$MODEL" -o fused.onnx
          onnxfuse report fused.onnx --format markdown >> "$GITHUB_STEP_SUMMARY"
          onnxfuse report fused.onnx -o report.html

      - name: Verify against the golden data and the baseline
        run: onnxfuse verify fused.onnx --data golden --baseline baseline.report.json --junit results.xml

      - name: Keep the results, and the reproducer of a wrong kernel
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: onnxfuse
          path: |
            report.html
            results.xml
            onnxfuse-reproducers/
