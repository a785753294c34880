"""One collective on its own, as HCCL's benchmark runs it."""

from compiler.errors import OptionError, suggestion
from compiler.frontends.builder import Builder, apply
from compiler.ir import DType
from compiler.ir.ranks import Parallelism, Shard

_OPS = {
    "all_reduce": "AllReduce",
    "all_gather": "AllGather",
    "reduce_scatter": "ReduceScatter",
    "all_to_all": "AllToAll",
    "broadcast": "Broadcast",
    "send_recv": "Send",
}
_IN_SHARES = ("AllGather", "ReduceScatter", "AllToAll")


def parallelism_of(op: str, ranks: int) -> Parallelism:
    """In `send_recv`, each rank of the first half sends to its partner in the second."""
    if _op(op) != "Send":
        return Parallelism(tp=ranks)
    if ranks % 2:
        raise OptionError(f"send_recv runs between pairs of ranks, so ranks must be even, not {ranks}.")
    return Parallelism(tp=ranks // 2, pp=2)


def collective(builder: Builder, op: str, bytes: int, ranks: int, dtype: str, rank: int = 0) -> None:
    """`bytes` is the full buffer on one rank. It is rounded up to whole elements, and to equal shares of them."""
    name, shard = _op(op), Shard(parallelism_of(op, ranks), rank)
    shares = ranks if name in _IN_SHARES else 1
    share = -(-bytes // (shares * DType(dtype.replace("fp8", "fp8_e4m3")).nbytes(1)))
    shape = (share if name == "AllGather" else share * shares,)
    builder.info.batch = 1
    if shard.index("pp"):
        builder.output(y=builder.op("Receive", peer=shard.group("pp")[0], shape=shape, dtype=dtype, node_name=op))
        return
    x = builder.input("x", shape, dtype)
    if name == "Send":
        apply(name, x, peer=shard.group("pp")[1], node_name=op)
    else:
        root = {"root": 0} if name == "Broadcast" else {}
        builder.output(y=apply(name, x, group=shard.group("tp"), node_name=op, **root))


def _op(spelling: str) -> str:
    by_letters = {name.replace("_", ""): op for name, op in _OPS.items()}
    if (letters := spelling.lower().replace("_", "").replace("-", "")) not in by_letters:
        raise OptionError(f"The parameter op cannot be '{spelling}'.{suggestion(spelling, _OPS)}")
    return by_letters[letters]
