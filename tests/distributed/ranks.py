"""Real MPI processes on this machine, which stay up between tests and take their jobs from a folder."""

import itertools
import os
import pickle
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MPIEXEC = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
PATIENCE = 120  # seconds, after which a job counts as hung
# Shared memory, and the loopback interface for the launcher.
_LOCAL = {"MPIR_CVAR_CH4_NETMOD": "ucx", "UCX_TLS": "self,sm", "HYDRA_HOST_FILE": ""}


def command(*words):
    return [MPIEXEC, "-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo", *map(str, words)]


def environment():
    paths = os.pathsep.join([str(ROOT), str(ROOT / "scripts")])
    return {name: x for name, x in (os.environ | _LOCAL).items() if x} | {"PYTHONPATH": paths}


def mpiexec(*words, cwd=None):
    return subprocess.run(
        command(*words),
        cwd=cwd,
        env=environment(),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        check=False,
    )


class Ranks:
    def __init__(self, size, folder):
        self.size, self._folder, self._numbers = size, folder, itertools.count()
        words = command("-n", size, sys.executable, "-m", __name__, folder)
        self._process = subprocess.Popen(words, env=environment(), stdin=subprocess.DEVNULL)
        self.is_usable = True

    def call(self, function, *arguments):
        """What `function(rank, *arguments)` returns or raises on each rank."""
        number, self.is_usable = self._post((function, arguments)), False
        paths, start = [self._folder / f"{number}.{rank}" for rank in range(self.size)], time.monotonic()
        while not all(x.exists() for x in paths):
            assert self._process.poll() is None, "the ranks have ended"
            assert time.monotonic() < start + PATIENCE, "the ranks hang"
            time.sleep(0.01)
        results, are_usable = zip(*(pickle.loads(x.read_bytes()) for x in paths), strict=True)
        self.is_usable = all(are_usable)
        return list(results)

    def results(self, function, *arguments):
        found = self.call(function, *arguments)
        if errors := [x for x in found if isinstance(x, Exception)]:
            raise next((x for x in errors if "rank" not in str(x)), errors[0])
        return found

    def close(self):
        self._post(None) if self.is_usable else self._process.terminate()
        self._process.wait(PATIENCE)

    def _post(self, job):
        _write(self._folder / str(number := next(self._numbers)), job)
        return number


def _write(path, content):
    path.with_name(f"{path.name}.part").write_bytes(pickle.dumps(content))
    path.with_name(f"{path.name}.part").rename(path)


def _serve(folder):
    import traceback

    from onnxfuse._distributed.world import world

    joined = world()
    for number in itertools.count():
        while not (path := folder / str(number)).exists():
            time.sleep(0.02)
        if (job := pickle.loads(path.read_bytes())) is None:
            return
        try:
            result = job[0](joined.ranks.own, *job[1])
        except Exception as error:
            error.add_note(traceback.format_exc())
            result = error
        _write(folder / f"{number}.{joined.ranks.own}", (result, not joined._broken))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
