"""Writing files so that a failure never leaves half of one."""

import contextlib
import os
import stat
import sys
from pathlib import Path

from onnxfuse._support.scratch import scratch_folder

RANK_FIELD = "{rank}"


def write_whole(path: Path, content: bytes, staging: Path | None = None) -> None:
    """Write atomically, by way of `staging`, a folder on the same file system, or else `path`'s own."""
    with scratch_folder(staging or path.parent) as folder:
        with (scratch := folder / "new").open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        copy_access(path, scratch)
        scratch.replace(path)


def copy_access(earlier: Path, new: Path) -> None:
    """Give `new` the mode, the group and the owner of the file that it will replace, if there is one."""
    try:
        status = earlier.stat()
    except OSError:
        return
    mode = status.st_mode & 0o777
    if sys.platform != "win32":
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with contextlib.suppress(OSError):  # only root may give a file away
                os.chown(new, owner, group)
        if new.stat().st_gid != status.st_gid:  # another group gets no more than anyone had
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    with contextlib.suppress(PermissionError):  # some file systems have no modes
        new.chmod(mode)


def is_rank_pattern(path: Path) -> bool:
    """Whether `path` stands for one file of each rank, and is not just a file with an odd name."""
    return RANK_FIELD in str(path) and not os.path.lexists(path)


def for_rank(path: Path, rank: int) -> Path:
    """A file that really has such a name is the same for all ranks."""
    return Path(str(path).replace(RANK_FIELD, str(rank))) if is_rank_pattern(path) else path
