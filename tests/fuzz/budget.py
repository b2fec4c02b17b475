"""ONNXFUSE_FUZZ=3000 gives each test that many examples, and ONNXFUSE_FUZZ_SEED picks others."""

import os

from hypothesis import HealthCheck, Phase, seed, settings


def fuzzing(examples):
    options = settings(
        max_examples=int(os.environ.get("ONNXFUSE_FUZZ", examples)),
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate, Phase.shrink],
    )
    return lambda test: seed(int(os.environ.get("ONNXFUSE_FUZZ_SEED", 0)))(options(test))
