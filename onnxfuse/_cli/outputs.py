"""Checking, before any work is done, that an output may be written; then writing it."""

import contextlib
import errno
from collections.abc import Iterable, Iterator
from pathlib import Path

from onnxfuse._support.errors import InputError, OnnxfuseError
from onnxfuse._support.files import for_rank, is_rank_pattern, write_whole

_DATA_FILES = ("data.json", "*.pb", "*.np[yz]", "test_data_set*/*")
_FAULTS_OF_THE_MACHINE = {errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EFBIG}


def protected(models: Iterable[Path | None], data: Iterable[Path | None] = ()) -> Iterator[Path]:
    """The files that no command may write: models with their weights and golden data, and other inputs."""
    for place in _of_every_rank(data):
        yield from _files_of_data(place)
    for model in _of_every_rank(models):
        yield from _data_beside(model)
        yield from _files_of_model(model)


def _of_every_rank(paths: Iterable[Path | None]) -> Iterator[Path]:
    """No rank may write over another's files either."""
    from onnxfuse._graph.ranks import MOST_RANKS

    for path in filter(None, paths):
        if is_rank_pattern(path):
            yield from filter(Path.exists, (for_rank(path, rank) for rank in range(MOST_RANKS)))
        else:
            yield path


def _files_of_model(path: Path) -> Iterator[Path]:
    """The model's file, then the files that hold its weights. Loads the model only if asked for those."""
    yield path
    from onnxfuse._graph.io.built import is_built_file
    from onnxfuse._graph.io.load import external_files, load_model
    from onnxfuse._graph.io.read_file import read_file

    with contextlib.suppress(InputError):  # whoever needs the model will say what is wrong with it
        if b"location" in read_file(path)[0].SerializeToString():  # the key that names a data file
            yield from external_files(load_model(path, may_be_built=True))
        if is_built_file(path):
            yield from (path.with_name(f"lib{path.stem}.so"), path.with_suffix(".h"))


def _files_of_data(place: Path) -> Iterator[Path]:
    yield place
    yield place.absolute().parent / "data.json"
    yield from (x for pattern in _DATA_FILES for x in place.glob(pattern))


def _data_beside(model: Path) -> Iterator[Path]:
    yield model.with_name("data.json")
    yield from model.parent.glob("test_data_set*/*")


def beside(model: Path, ending: str) -> Path:
    return model.with_name((model.stem if model.suffix.lower() == ".onnx" else model.name) + ending)


def check_output(path: Path, inputs: Iterable[Path]) -> None:
    with writing(path):
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a folder")
        if not path.parent.is_dir():
            raise InputError(f"cannot write {path}: there is no folder {path.parent}")
        if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
            raise InputError(f"will not overwrite {path}: it is an input")


def is_stream(path: Path) -> bool:
    """Whether `path` is a device or a pipe, which must be written in place and never replaced."""
    return path.exists() and not path.is_file()


def write_output(path: Path, content: bytes) -> None:
    with writing(path):
        if is_stream(path):
            with contextlib.suppress(BrokenPipeError):
                path.write_bytes(content)
        else:
            write_whole(path.resolve(), content)


@contextlib.contextmanager
def writing(path: Path | None) -> Iterator[None]:
    """Name `path`, and not some scratch file, in what goes wrong."""
    try:
        yield
    except OSError as error:
        if path is None:
            raise
        kind = OnnxfuseError if error.errno in _FAULTS_OF_THE_MACHINE else InputError
        raise kind(f"cannot write {path}: {error.strerror or error}") from error
