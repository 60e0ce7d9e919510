"""Says in one sentence what limits a program, and lays out its price as plain data."""

from typing import Any

from byways.programs.cost.price import Price

_LISTED_OPS = 8
_NOTABLE_SHARE = 0.2


def bottleneck(price: Price) -> str:
    def share(seconds: float) -> str:
        return f"{seconds / price.seconds:.0%} of the time"

    def costliest(*words: str) -> str:
        op = next((op for op in price.ops if any(word in op.kind for word in words)), None)
        return "" if op is None else f" ({op.kind}{f' at {op.source}' if op.source else ''})"

    on_path = price.dcn_seconds - price.dcn_stall_seconds > price.dcn_stall_seconds
    losses = {
        f"Padding wastes {share(price.padding_seconds)}{costliest('dot', 'conv')}: make the "
        "matmuls' dimensions on each device multiples of the MXU's size.": price.padding_seconds,
        f"Matmuls wait for HBM for {share(price.starved_seconds)}: the batch is too small for "
        "the weights that they read.": price.starved_seconds,
        f"Work other than matmuls, bound by HBM or the vector unit, takes "
        f"{share(rest := price.memory_seconds - price.starved_seconds)}.": rest,
        f"Waiting for ICI takes {share(price.ici_seconds)}"
        f"{costliest('all_', 'scatter', 'permute', 'halo')}: each device's batch is too small to "
        "hide it, or tensor parallelism is too wide.": price.ici_seconds,
        f"Waiting for DCN takes {share(price.dcn_seconds)}{costliest('DCN')}: "
        + (
            "keep tensor parallelism and FSDP within a slice, and data parallelism across slices."
            if on_path
            else "there are many collectives across slices for so short a step."
        ): price.dcn_seconds,
        f"Launching, and offloads over PCIe, take {share(price.host_seconds)}: the program is "
        "very short, or it offloads too much.": price.host_seconds,
    }
    sentence, seconds = max(losses.items(), key=lambda loss: loss[1])
    if seconds >= _NOTABLE_SHARE * price.seconds or not price.flops:
        return sentence
    useful_seconds = price.mxu_seconds - price.padding_seconds
    return f"The MXU is the limit: useful matmuls take {share(useful_seconds)}."


def explanation(price: Price) -> dict[str, Any]:
    parts = ("mxu", "memory", "ici", "dcn", "host")
    return {
        **{f"{part}_seconds": getattr(price, f"{part}_seconds") for part in parts},
        "bottleneck": bottleneck(price),
        "costliest_ops": [
            {"kind": op.kind, "source": op.source, "seconds": op.seconds}
            for op in price.ops[:_LISTED_OPS]
        ],
    }
