"""Chooses the most queries that one task takes."""

from onnxfuse._plan_ir.host_expr import HostExpr, call, ceil_div, round_up

_MAX_BLOCK_QUERIES = 768
# Each task packs all the keys and values, which takes about as long as this many queries.
_PACKING_COST = 16


def block_queries(batch: int, queries: int, mr: int, threads: int) -> int:
    def time(block: int) -> int:
        rounds = ceil_div(batch * ceil_div(queries, block), threads)
        return rounds * (min(block, queries) + _PACKING_COST)

    fewest = ceil_div(queries, _MAX_BLOCK_QUERIES)
    return min(
        (round_up(ceil_div(queries, count), mr) for count in range(fewest, fewest + threads)), key=time
    )


def block_queries_at_run_time(batch: HostExpr, queries: HostExpr, mr: int, threads: HostExpr) -> HostExpr:
    """What `block_queries` gives, from its twin in runtime/blocking.c."""
    return call("attention_block_queries", batch, queries, _MAX_BLOCK_QUERIES, _PACKING_COST, mr, threads)
