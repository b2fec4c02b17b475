"""onnxfuse generate"""

import math
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import click

from onnxfuse._cli import terminal
from onnxfuse._cli.parameters import PATH, QUIET, SESSION_DEVICE, STORED_PRECISION
from onnxfuse._report.render.wording import counted
from onnxfuse._support.errors import InputError


@click.command(short_help="Continue a prompt with a language model.")
@click.argument("model", type=PATH)
@click.option("--prompt", required=True, metavar="TEXT", help="Given as it is, with no chat template.")
@click.option("--max-tokens", type=click.IntRange(1), default=128, show_default=True, metavar="N")
@click.option(
    "--temperature", type=click.FloatRange(0), default=0.0, help="[default: 0, the likeliest token]"
)
@click.option(
    "--top-p",
    type=click.FloatRange(0, 1, min_open=True),
    default=1.0,
    help="Sample from the likeliest tokens that add up to this. [default: 1]",
)
@click.option("--seed", type=click.IntRange(0), metavar="N", help="[default: another for each run]")
@click.option("--tokenizer", type=PATH, metavar="FILE", help="[default: the tokenizer.json beside MODEL]")
@SESSION_DEVICE
@STORED_PRECISION
@click.option("--threads", type=click.IntRange(1, 4096), metavar="N", help="The most CPU threads.")
@QUIET
def generate(
    model: Path,
    prompt: str,
    max_tokens: int,
    temperature: float,
    top_p: float,
    seed: int | None,
    tokenizer: Path | None,
    device: str,
    precision: str | None,
    threads: int | None,
) -> None:
    """Stream the text with which MODEL, a plain or fused decoder, continues the prompt.

    \b
    Example:
      onnxfuse generate smollm2/model.onnx --prompt "The capital of France is" --max-tokens 20
    """
    from onnxfuse import InferenceSession
    from onnxfuse._generate.decoder import Decoder
    from onnxfuse._generate.sampling import Sampler
    from onnxfuse._generate.vocabulary import Vocabulary, find_tokenizer

    if not math.isfinite(temperature + top_p):
        raise InputError("--temperature and --top-p must be finite numbers")
    if not model.is_file():
        raise InputError(f"cannot load {model}: it is not a file")
    vocabulary, sample = Vocabulary(tokenizer or find_tokenizer(model)), Sampler(temperature, top_p, seed)
    given, start, steps = vocabulary.encode(prompt), time.perf_counter(), list[float]()
    with terminal.progress(f"Starting {model}"):
        session = InferenceSession(model, device, precision, threads)
        decoder = Decoder(model, session)
        try:
            first = sample(decoder.step(given))
        except InputError as error:
            raise InputError(
                f"{model} does not take the prompt's {counted(len(given), 'token')}, which may be "
                f"more than its context holds, or another model's: {error}"
            ) from error
    waited, made = time.perf_counter() - start, list[int]()
    refusals: list[InputError] = []

    def tokens() -> Iterator[int]:
        token = first
        while token not in vocabulary.stop_tokens:
            made.append(token)
            yield token
            if len(made) == max_tokens:
                return
            began = time.perf_counter()
            try:
                token = sample(decoder.step([token]))
            except InputError as error:
                refusals.append(error)
                return
            steps.append(time.perf_counter() - began)

    terminal.stream(vocabulary.pieces(given, tokens()))
    # The median leaves out the steps that compile.
    rate = f", then {1 / statistics.median(steps):.1f} tokens a second" if steps else ""
    terminal.note(f"{counted(len(made), 'token')} on {session.device}: the first after {waited:.1f} s{rate}")
    if refusals:
        length = len(given) + len(made)
        raise InputError(
            f"{model} does not take token {length:,}, so its context is probably full: {refusals[0]}"
        )
