"""What a kernel can find wrong with its data."""

import enum


class Problem(enum.IntFlag):
    """Kernels set these bits in the status word, and go on with a harmless value."""

    INDEX = enum.auto()
    POSITION = enum.auto()
    TOKEN = enum.auto()
    KEY_COUNT = enum.auto()
    DIVISOR = enum.auto()
    CACHE_INDEX = enum.auto()
    SEQUENCE_LENGTH = enum.auto()


_MESSAGES = {
    Problem.INDEX: "an index given to a gather or a scatter is out of range",
    Problem.POSITION: "a position given to a rotary embedding is negative or out of range",
    Problem.TOKEN: "an id given to an EmbedLayerNormalization is negative or out of range",
    Problem.KEY_COUNT: "a count of keys given to an attention is negative or out of range",
    Problem.DIVISOR: "an integer Div or Mod is given a divisor of 0, which is a division by zero",
    Problem.CACHE_INDEX: "a write index given to a TensorScatter is negative or out of range",
    Problem.SEQUENCE_LENGTH: "a sequence length given to an RNN, a GRU or an LSTM is negative or too large",
}


def explain_status(status: int) -> str:
    return "; ".join(_MESSAGES[problem] for problem in Problem(status))
