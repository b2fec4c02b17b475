"""Write a model and the files that belong to it: all of them, or none."""

import contextlib
import errno
import functools
import glob
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType

import onnx_ir as ir

from onnxfuse._graph.io.encode import (
    Piece,
    contents,
    encode_external,
    encode_inline,
    fits_in_one_file,
    to_proto,
)
from onnxfuse._graph.io.external_data import external_files
from onnxfuse._support.errors import InputError, OnnxfuseError
from onnxfuse._support.files import copy_access
from onnxfuse._support.scratch import scratch_folder

__all__ = ["save_model", "save_models", "to_proto"]

# Another destination mends these. Any other failure, such as a full disk, is the machine's.
_BAD_DESTINATION = frozenset(
    {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT, errno.ENOTDIR, errno.EISDIR}
    | {errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL}
)
_INTERIM = ".onnxfuse-interim-"


def save_model(
    model: ir.Model,
    path: str | os.PathLike[str],
    *,
    protected: Iterable[str | os.PathLike[str]] = (),
    beside: Mapping[Path, bytes] = MappingProxyType({}),
) -> None:
    """Write `model` to `path` and each of `beside`, never over `protected` or the model's own data files.

    Weights go to `<path>.data` if the model came with external data or is too large for one file.
    """
    path = Path(path)
    files: list[tuple[Path, list[Piece]]] = [(Path(other), [content]) for other, content in beside.items()]
    files += _encoded(model, path)
    data_file, sources = _data_file(path), external_files(model)
    _check_destinations([destination for destination, _ in files], [*map(Path, protected), *sources])
    with contextlib.ExitStack() as cleanup:
        scratches = {}
        for destination, pieces in files:
            with _reporting(destination):
                scratches[destination] = cleanup.enter_context(scratch_folder(destination.parent)) / "new"
                _write(scratches[destination], pieces, like=_access_source(destination, path))
        if data_file in scratches and path.exists():
            _hand_over(model, path, scratches, data_file)
        else:
            _move_into_place(scratches)
            _remove_interim_data(model, data_file)


def save_models(models: Iterable[tuple[ir.Model, Path]], *, protected: Iterable[Path] = ()) -> None:
    """Write each model to its path, as `save_model` does: all of them, or none.

    A model is written out before the next is taken, so a generator need not hold them all in memory.
    """
    protected = list(protected)
    scratches: dict[Path, Path] = {}
    with contextlib.ExitStack() as cleanup:
        # One for each folder, since each holds a file descriptor.
        scratch_in = functools.cache(lambda folder: cleanup.enter_context(scratch_folder(folder)))
        for model, path in models:
            files = _encoded(model, path)
            _check_destinations(
                [destination for destination, _ in files], [*protected, *external_files(model)]
            )
            for destination, pieces in files:
                with _reporting(destination):
                    scratches[destination] = scratch_in(destination.parent) / f"{len(scratches)}.new"
                    _write(scratches[destination], pieces, like=_access_source(destination, path))
        _check_destinations(list(scratches), [])
        _replace_all(scratches)


def _data_file(path: Path) -> Path:
    return path.parent / f"{path.name}.data"


def _encoded(model: ir.Model, path: Path) -> list[tuple[Path, list[Piece]]]:
    """The data file, if there is one, and then the model's."""
    if not external_files(model) and fits_in_one_file(model):
        return [(path, encode_inline(model))]
    pieces, data = encode_external(model, _data_file(path).name)
    return [(_data_file(path), data), (path, pieces)] if data else [(path, pieces)]


def _access_source(destination: Path, path: Path) -> Path:
    """Weights that move out of a private model stay private."""
    return path if destination == _data_file(path) and not destination.exists() else destination


def _check_destinations(destinations: list[Path], protected: list[Path]) -> None:
    seen = set()
    for destination in reversed(destinations):
        with _reporting(destination):
            if not destination.parent.is_dir():
                raise InputError(f"cannot write {destination}: there is no folder {destination.parent}")
            if destination.exists() and not destination.is_file():
                kind = "a folder" if destination.is_dir() else "not a regular file"
                raise InputError(f"cannot write {destination}: it is {kind}")
            for source in protected:
                if _same_file(destination, source):
                    raise InputError(f"cannot write {destination}: it would overwrite the input {source}")
            place = destination.parent.resolve() / destination.name
            if place in seen:
                raise InputError(f"cannot write {destination}: two of the outputs would have this name")
            seen.add(place)


def _same_file(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():
        return first.samefile(second)
    return os.path.realpath(first) == os.path.realpath(second)


def _write(path: Path, pieces: list[Piece], like: Path) -> None:
    with path.open("xb") as file:
        file.writelines(contents(pieces))
        file.flush()
        # Some file systems report a full disk only now.
        os.fsync(file.fileno())
    copy_access(like, path)


def _hand_over(model: ir.Model, path: Path, scratches: dict[Path, Path], data_file: Path) -> None:
    """Replace a model and its data file, by way of an interim model that reads the new data by another name.

    Killed at any point, this leaves a whole model, the earlier or the new one.
    """
    rest = {
        destination: scratch
        for destination, scratch in scratches.items()
        if destination not in (path, data_file)
    }
    interim_data = data_file.with_name(data_file.name + _INTERIM + secrets.token_hex(4))
    interim = scratches[path].with_name("interim")
    try:
        with _reporting(data_file):
            scratches[data_file].replace(interim_data)
            _write(interim, encode_external(model, interim_data.name)[0], like=path)
        _move_into_place({**rest, path: interim})
    except (OnnxfuseError, KeyboardInterrupt) as error:
        # An interrupt may have come just after the rename.
        if interim.exists() or isinstance(error, OnnxfuseError):
            interim_data.unlink(missing_ok=True)
        raise
    # The new model is whole from here on, so nothing that fails now is an error.
    with contextlib.suppress(OSError):
        data_file.unlink(missing_ok=True)
        # A copy, since onnx refuses a data file that has a second link.
        shutil.copyfile(interim_data, scratches[data_file])
        with scratches[data_file].open("r+b") as file:
            os.fsync(file.fileno())
        copy_access(interim_data, scratches[data_file])
        scratches[data_file].replace(data_file)
        scratches[path].replace(path)
        _remove_interim_data(model, data_file)


def _remove_interim_data(model: ir.Model, data_file: Path) -> None:
    """Remove interim data files, including any that a killed process has left."""
    inputs = {x.resolve() for x in external_files(model)}
    with contextlib.suppress(OSError):
        for leftover in data_file.parent.glob(glob.escape(data_file.name + _INTERIM) + "?" * 8):
            if leftover.resolve() not in inputs:
                leftover.unlink()


def _move_into_place(scratches: dict[Path, Path]) -> None:
    """Rename the files, the model last. If one rename fails, those before it are undone."""
    *companions, model_file = scratches
    with contextlib.ExitStack() as undo:
        for destination in companions:
            with _reporting(destination):
                if os.path.lexists(destination):
                    earlier = destination.replace(scratches[destination].with_name("earlier"))
                    undo.callback(earlier.replace, destination)
                scratches[destination].replace(destination)
                undo.callback(destination.unlink)
        with _reporting(model_file):
            scratches[model_file].replace(model_file)
        undo.pop_all()


def _replace_all(scratches: dict[Path, Path]) -> None:
    """Move every earlier file away, then the new ones in. If one rename fails, those before it are undone.

    Killed at any point, this leaves no model beside another's data, and no mix of earlier and new models.
    """
    with contextlib.ExitStack() as undo:
        for destination in filter(os.path.lexists, reversed(scratches)):
            with _reporting(destination):
                earlier = destination.replace(scratches[destination].with_suffix(".earlier"))
                undo.callback(earlier.replace, destination)
        for destination, scratch in scratches.items():
            with _reporting(destination):
                undo.callback(scratch.replace(destination).unlink)
        undo.pop_all()


@contextlib.contextmanager
def _reporting(destination: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = InputError if error.errno in _BAD_DESTINATION else OnnxfuseError
        raise kind(f"cannot write {destination}: {error.strerror or error}") from error
