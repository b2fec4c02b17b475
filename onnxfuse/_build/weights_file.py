"""Packs the weights of all plans into one run of bytes, with a checksum for each."""

from typing import BinaryIO, NamedTuple

import numpy as np

from onnxfuse._codegen.weights import Weight
from onnxfuse._graph.io.external_data import release_mapped_pages
from onnxfuse._plan_ir.host_expr import round_up
from onnxfuse._plan_ir.plan import ALIGNMENT

_CHUNK_WORDS = 2**18


class StoredWeight(NamedTuple):
    offset: int
    nbytes: int  # with its padding
    checksum: tuple[int, int]


class WeightsFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.nbytes = file, 0
        self._stored: dict[Weight, StoredWeight] = {}

    def store(self, weight: Weight) -> StoredWeight:
        if weight not in self._stored:
            content = np.ascontiguousarray(weight.array()).reshape(-1).view(np.uint8)
            if padding := round_up(len(content), ALIGNMENT) - len(content):
                content = np.pad(content, (0, padding))
            self._file.write(content.data)
            self._stored[weight] = StoredWeight(self.nbytes, len(content), checksum(content))
            self.nbytes += len(content)
            release_mapped_pages()
        return self._stored[weight]

    def pad_to(self, nbytes: int) -> None:
        self.nbytes += self._file.write(bytes(max(nbytes - self.nbytes, 0)))


def checksum(content: np.ndarray) -> tuple[int, int]:
    """Fletcher's, as in session.c: the sum of the 32-bit words, and the sum of its running values."""
    words, total, sums = content.view("<u4"), 0, 0
    for start in range(0, len(words), _CHUNK_WORDS):
        running = np.cumsum(words[start : start + _CHUNK_WORDS], dtype=np.uint64)
        sums += total * len(running) + int(running.sum())
        total += int(running[-1])
    return total % 2**64, sums % 2**64
