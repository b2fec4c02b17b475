"""cp.async.bulk: TMA's loads, stores and prefetches, of tensors and of plain ranges."""

from onnxfuse._emulator.errors import UnsupportedPtxError
from onnxfuse._emulator.native import CORE
from onnxfuse._emulator.ptx.assembler import Assembler
from onnxfuse._emulator.ptx.instructions.forms import Emitter, Mnemonic, expect, without_operands
from onnxfuse._emulator.ptx.parser import elements, integer

_MOST_AXES = 5


def bulk_copy(mnemonic: Mnemonic) -> Emitter:
    if mnemonic.take("commit_group"):
        return without_operands("commit_stores")
    if mnemonic.take("wait_group"):
        return _wait_for_stores(mnemonic)
    rank = int(mnemonic.need("1d", "2d", "3d", "4d", "5d")[0]) if mnemonic.take("tensor") else 0
    action = _take_action(mnemonic)
    is_im2col = rank > 2 and action != "store" and mnemonic.take("im2col")
    if rank and not is_im2col:
        mnemonic.take("tile")
    is_multicast = action == "load" and mnemonic.take("multicast::cluster")
    mode = (CORE.COPY_IM2COL if is_im2col else 0) | (CORE.COPY_MULTICAST if is_multicast else 0)
    names = [
        *{"load": ("shared", "global"), "store": ("global", "shared"), "prefetch": ("global",)}[action],
        *(() if rank else ("size",)),
        *(("mbarrier",) if action == "load" else ()),
        *(("offsets",) if is_im2col else ()),
        *(("blocks",) if is_multicast else ()),
        *(("policy",) if mnemonic.take("L2::cache_hint") else ()),
    ]

    def emit(assembler: Assembler, operands: list[str]) -> None:
        given = dict(zip(names, expect(operands, len(names)), strict=True))
        if rank:
            tensor_map, _, coordinates = given["global"][1:-1].partition(",")
            given["global"], numbers = f"[{tensor_map}]", expect(elements(coordinates or "{}"), rank)
        else:
            numbers = [given["size"]]
        offsets = expect(elements(given["offsets"]), rank - 2) if is_im2col else []
        assembler.emit(
            f"bulk_{action}",
            assembler.summed_address(given.get("shared", "[0]"), "shared"),
            assembler.summed_address(given["global"], "generic"),
            assembler.summed_address(given.get("mbarrier", "[0]"), "shared"),
            assembler.source(given.get("blocks", "0"), "b16"),
            *(assembler.source(text, "s32") for text in numbers + ["0"] * (_MOST_AXES - len(numbers))),
            *(assembler.source(text, "b16") for text in offsets),
            mode=mode,
            size=rank,
        )

    return emit


def _take_action(mnemonic: Mnemonic) -> str:
    if mnemonic.take("prefetch"):
        mnemonic.need("L2")
        mnemonic.need("global")
        return "prefetch"
    spaces = "shared::cta", "shared::cluster", "global"
    match mnemonic.need(*spaces), mnemonic.need(*spaces):
        case "global", "shared::cta":
            mnemonic.need("bulk_group")
            return "store"
        case "shared::cta" | "shared::cluster", "global":
            mnemonic.need("mbarrier::complete_tx::bytes")
            return "load"
    raise UnsupportedPtxError("a bulk copy is emulated only between global and shared memory")


def _wait_for_stores(mnemonic: Mnemonic) -> Emitter:
    mode = CORE.COPY_READ_ONLY if mnemonic.take("read") else 0

    def emit(assembler: Assembler, operands: list[str]) -> None:
        assembler.emit("wait_stores", mode=mode, immediate=integer(*expect(operands, 1)))

    return emit
