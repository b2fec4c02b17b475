"""What the cuda device asks of NCCL. MPI plays NCCL's documented part, on the emulator's memory."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import onnxfuse
from benchmarks.host.fake_cupy import standing_in
from onnxfuse._targets.cuda.arch import Family
from onnxfuse._targets.cuda.first_use import verdicts
from onnxfuse._targets.cuda.runtime import nccl_streams
from tests.distributed.support import expected_outputs, rank_feeds, rank_models
from tests.support import assert_close

LAYER = """
    g (float[6, 16] x) => (float[?, 8] scattered, float[?, 8] reduced, float[?, 8] exchanged) {
        whole = AllGather<axis = 0>(x) h = MatMul(whole, up)
        p = MatMul(h, a) scattered = ReduceScatter<axis = 0>(p)
        q = MatMul(scattered, b) reduced = AllReduce(q)
        r = MatMul(reduced, c) exchanged = AllToAll(r)
    }"""
WEIGHTS = {"up": (16, 24), "a": (24, 8), "b": (8, 8), "c": (8, 8)}


class Nccl:
    """The module and its communicator in one, with the names and argument orders of cupy.cuda.nccl."""

    available, NcclError = True, type("NcclError", (RuntimeError,), {})
    NCCL_UINT8, NCCL_FLOAT32, NCCL_SUM = np.dtype(np.uint8), np.dtype(np.float32), "sum"

    def __init__(self, machine):
        from mpi4py import MPI

        self._machine, self._mpi, self._group, self.calls = machine, MPI.COMM_WORLD, None, set()

    def get_unique_id(self):
        return b"made by", self._mpi.rank

    def NcclCommunicator(self, size, identity, rank):
        assert (size, identity, rank) == (self._mpi.size, (b"made by", 0), self._mpi.rank)
        return self

    def check_async_error(self):
        self.calls.add("check_async_error")

    def allGather(self, source, target, count, dtype, stream):
        self._write(
            "allGather", target, np.concatenate(self._mpi.allgather(self._read(source, count, dtype)))
        )

    def allReduce(self, source, target, count, dtype, op, stream):
        self._write("allReduce", target, self._mpi.allreduce(self._read(source, count, dtype)))

    def reduceScatter(self, source, target, count, dtype, op, stream):
        total = self._mpi.allreduce(self._read(source, count * self._mpi.size, dtype))
        self._write("reduceScatter", target, total.reshape(-1, count)[self._mpi.rank])

    def groupStart(self):
        self._group = SimpleNamespace(sends=[], receives=[])

    def send(self, source, count, dtype, peer, stream):
        self._group.sends.append(self._mpi.isend(self._read(source, count, dtype), peer))

    def recv(self, target, count, dtype, peer, stream):
        self._group.receives.append((target, count, peer))

    def groupEnd(self):
        group, self._group = self._group, None
        for target, count, peer in group.receives:
            self._write("recv", target, message := self._mpi.recv(source=peer))
            assert len(message) == count
        for request in group.sends:
            request.wait()

    def _read(self, address, count, dtype):
        return self._machine.read(address, count * dtype.itemsize).view(dtype)

    def _write(self, call, address, array):
        self.calls.add(call)
        self._machine.write(address, array.view(np.uint8))


def run_on_stand_ins(rank, models, feeds, has_nccl=True):
    nccl_streams._communicator.cache_clear()
    with standing_in(emulates=True) as driver:
        nccl, driver.gpu_count = Nccl(driver.machine), len(models)
        nccl.available = has_nccl
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "cupy.cuda", SimpleNamespace(nccl=nccl))
            session = onnxfuse.InferenceSession(models[rank], "cuda", "fp32")
        runs = [session.run(None, feeds[rank]) for _ in range(3)]
        assert driver.contexts == {rank}
        return runs, nccl.calls, driver.calls["graph"]


@pytest.mark.parametrize(
    ("windows", "calls"),
    [("never", {"allGather", "allReduce", "reduceScatter", "recv"}), ("always", {"recv"})],
)
def test_the_calls_give_the_right_results_also_when_graphs_are_replayed(ranks, windows, calls):
    models = rank_models(LAYER, 3, **WEIGHTS)
    fused, feeds = [onnxfuse.optimize(x, windows=windows).model for x in models], rank_feeds(models)
    found = ranks(3).results(run_on_stand_ins, fused, feeds)
    for (runs, made, replays), expected in zip(found, expected_outputs(models, feeds), strict=True):
        assert_close(runs, [expected] * 3)
        assert made == {*calls, "check_async_error"} and replays


def trusted_families(rank, models):
    """Each rank's check fails another family."""
    nccl_streams._communicator.cache_clear()
    failing = [Family.IM2COL, Family.DEPENDENT_LAUNCH][rank]
    with standing_in(emulates=True, gpu="H100") as driver, pytest.MonkeyPatch.context() as patch:

        def failures(gpu, number, checker, families):
            assert (number, driver.contexts) == (rank, set())
            return dict.fromkeys(Family) | {failing: "it is wrong"}

        driver.gpu_count = len(models)
        patch.setattr(verdicts, "_cached_failures", failures)
        patch.setitem(sys.modules, "cupy.cuda", SimpleNamespace(nccl=Nccl(driver.machine)))
        return set(filter(onnxfuse.InferenceSession(models[rank], "cuda")._device.target.arch.allows, Family))


def test_each_rank_checks_its_own_gpu_and_all_use_what_passed_everywhere(ranks):
    found = ranks(2).results(trusted_families, rank_models(LAYER, 2, **WEIGHTS))
    assert found == [set(Family) - {Family.IM2COL, Family.DEPENDENT_LAUNCH}] * 2


def test_a_missing_nccl_is_named(ranks):
    models = rank_models(LAYER, 2, **WEIGHTS)
    for error in ranks(2).call(run_on_stand_ins, models, rank_feeds(models), False):
        assert "pip install nvidia-nccl" in str(error)
