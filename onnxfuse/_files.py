"""Writing files so that a failure never leaves half of one."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path beside `path`, which replaces `path` only if the block succeeds."""
    scratch = path.with_name(f".onnxfuse-{secrets.token_hex(8)}.tmp")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


RANK_FIELD = "{rank}"


def write_whole(path: Path, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def is_rank_pattern(path: Path) -> bool:
    """Whether `path` stands for one file of each rank, and is not just a file with an odd name."""
    return RANK_FIELD in str(path) and not os.path.lexists(path)


def for_rank(path: Path, rank: int) -> Path:
    """A file that really has such a name is the same for all ranks."""
    return Path(str(path).replace(RANK_FIELD, str(rank))) if is_rank_pattern(path) else path
