"""A model's tokenizer and stop tokens, from the files that are published with it."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from onnxfuse._support.errors import InputError, UnavailableError
from onnxfuse._support.extras import install_command

_TOKENIZER = "tokenizer.json"
_CONFIGS = ("generation_config.json", "genai_config.json", "config.json")


def find_tokenizer(model: Path) -> Path:
    """A hub's repository keeps its models in a folder below the tokenizer."""
    folder = model.absolute().parent
    found = next((x for x in (folder / _TOKENIZER, folder.parent / _TOKENIZER) if x.is_file()), None)
    if found is None:
        raise InputError(f"there is no {_TOKENIZER} beside {model} or one folder up: give --tokenizer")
    return found


class Vocabulary:
    def __init__(self, path: Path) -> None:
        try:
            from tokenizers import CompiledTokenizer, Tokenizer
        except ImportError as error:
            raise UnavailableError(f"generate needs a tokenizer: {install_command('generate')}") from error
        try:
            tokenizer = Tokenizer.from_file(str(path))
            tokenizer.padding = tokenizer.truncation = None  # a saved one may remember these from training
            self._tokenizer: CompiledTokenizer = tokenizer.compile()
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"cannot load the tokenizer {path}: {error}") from error
        self._path = path
        self.stop_tokens = next(filter(None, (_stop_tokens(path.with_name(x)) for x in _CONFIGS)), [])

    def encode(self, prompt: str) -> list[int]:
        try:
            prompt.encode()
        except UnicodeEncodeError as error:
            raise InputError("the prompt is not valid UTF-8") from error
        if not (tokens := self._tokenizer.encode(prompt).ids):
            raise InputError("the prompt has no tokens")
        return tokens

    def pieces(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text that each token completes. The prompt decides whether the first starts with a space."""
        stream = self._tokenizer.decode_stream(prompt, skip_special_tokens=True)
        for token in tokens:
            if self._tokenizer.id_to_token(token) is None:
                raise InputError(f"{self._path} has no token {token}, so it is not this model's tokenizer")
            yield stream.step(token) or ""


def _stop_tokens(config: Path) -> list[int]:
    if not config.is_file():
        return []
    try:
        content = json.loads(config.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {config}: {error}") from error
    match content:
        case {"eos_token_id": stated} | {"model": {"eos_token_id": stated}}:
            return [x for x in (stated if isinstance(stated, list) else [stated]) if isinstance(x, int)]
    return []
