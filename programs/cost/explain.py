"""Says in one sentence what limits a program, and lays out its price as plain data."""

from dataclasses import asdict, dataclass
from typing import Any

from byways.programs.cost.price import Price
from byways.programs.cost.ranges import outside_ground

_LISTED_OPS = 8
_NOTABLE_SHARE = 0.2  # of the time; a smaller loss leaves the MXU as the limit


@dataclass(frozen=True)
class _Loss:
    """Time that is not spent on useful matmuls, and how to tell the user about it."""

    seconds: float
    sentence: str  # with `{share}` for its share of the time, and maybe `{op}` for the costliest
    op_words: tuple[str, ...] = ()  # an operation is to blame if its kind has one of these


def bottleneck(price: Price) -> str:
    loss = max(_losses(price), key=lambda loss: loss.seconds)
    if price.flops and loss.seconds < _NOTABLE_SHARE * price.seconds:
        useful_seconds = price.mxu_seconds - price.padding_seconds
        return f"The MXU is the limit: useful matmuls take {_share(useful_seconds, price)}."
    return loss.sentence.format(
        share=_share(loss.seconds, price), op=_costliest(price, loss.op_words)
    )


def explanation(price: Price) -> dict[str, Any]:
    return {
        "mxu_seconds": price.mxu_seconds,
        "memory_seconds": price.memory_seconds,
        "ici_seconds": price.ici_seconds,
        "dcn_seconds": price.dcn_seconds,
        "host_seconds": price.host_seconds,
        "bottleneck": bottleneck(price),
        "outside_measured_ground": outside_ground(price),
        "costliest_ops": [asdict(op) for op in price.ops[:_LISTED_OPS]],
    }


def _losses(price: Price) -> list[_Loss]:
    if price.dcn_seconds - price.dcn_stall_seconds > price.dcn_stall_seconds:
        dcn_advice = (
            "keep tensor parallelism and FSDP within a slice, and data parallelism across slices."
        )
    else:
        dcn_advice = "the slices wait for the slowest, and for collectives that follow one another."
    return [
        _Loss(
            price.padding_seconds,
            "Padding wastes {share}{op}: make the matmuls' dimensions on each device multiples of "
            "the MXU's size.",
            op_words=("dot", "conv"),
        ),
        _Loss(
            price.starved_seconds,
            "Matmuls wait for HBM for {share}: the batch is too small for the weights that they "
            "read.",
        ),
        _Loss(
            price.memory_seconds - price.starved_seconds,
            "Work other than matmuls, bound by HBM or the vector unit, takes {share}.",
        ),
        _Loss(
            price.ici_seconds,
            "Waiting for ICI takes {share}{op}: each device's batch is too small to hide it, or "
            "tensor parallelism is too wide.",
            op_words=("all_", "scatter", "permute", "halo"),
        ),
        _Loss(
            price.dcn_seconds, "Waiting for DCN takes {share}{op}: " + dcn_advice, op_words=("DCN",)
        ),
        _Loss(
            price.host_seconds,
            "Launching, and offloads over PCIe, take {share}: the program is very short, or it "
            "offloads too much.",
        ),
    ]


def _share(seconds: float, price: Price) -> str:
    return f"{seconds / price.seconds:.0%} of the time"


def _costliest(price: Price, words: tuple[str, ...]) -> str:
    for op in price.ops:
        if any(word in op.kind for word in words):
            return f" ({op.kind} at {op.source})" if op.source else f" ({op.kind})"
    return ""
