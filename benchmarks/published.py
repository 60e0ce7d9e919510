"""The published measurements in data/, each with the program that it measured."""

import csv
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from byways._estimate import inputs
from byways._estimate.mesh import mesh_devices
from byways._estimate.workload import Workload
from byways.cluster.calibration import HOST_TIMING_SECONDS, Tuning
from byways.cluster.config.schema import NetworkConfig
from byways.cluster.network.links import Links
from byways.cluster.slice_names import parse_slice
from byways.cluster.topology import Devices, Fleet
from byways.programs.compiler.lowering import lower
from byways.programs.cost.collectives import Collectives
from byways.programs.cost.fused import Fused
from byways.programs.cost.price import Price, price_fused

DATA = Path(__file__).parent / "data"


@dataclass(frozen=True, kw_only=True)
class Case:
    """One measurement, and a way to predict it under any tuning."""

    id: str
    group: str
    family: str = ""  # of its model, if it has one
    fleet: Fleet
    measured_seconds: float
    price: Callable[[Tuning], Price]
    extra_seconds: float = 0  # that the way of measuring adds

    def seconds(self, tuning: Tuning | None = None) -> float:
        return self.price(tuning or self.fleet.chip.tuning).seconds + self.extra_seconds


def _pricer(
    fleet: Fleet, function: object, arguments: tuple, devices: Devices | None = None
) -> Callable[[Tuning], Price]:
    program, axes = lower(function, arguments)
    fused = Fused(program, fleet.chip)
    placed = Collectives(devices or mesh_devices(fleet, axes), fleet)

    def price(tuning: Tuning) -> Price:
        shape = replace(fleet.shape, chip=replace(fleet.chip, tuning=tuning))
        return price_fused(fused, placed, Links(replace(fleet, shape=shape), NetworkConfig()))

    return price


def _of_workload(name: str, group: str, family: str, job: Workload, seconds: float) -> Case:
    price = _pricer(job.fleet, *job.function(job.mesh()))
    return Case(
        id=name, group=group, family=family, fleet=job.fleet, measured_seconds=seconds, price=price
    )


def training_runs() -> list[Case]:
    path = DATA / "training-runs.csv"
    models = (record["model"] for record in csv.DictReader(path.read_text().splitlines()))
    families = (re.match("[a-z]+", model.replace("mixtral", "mistral"))[0] for model in models)
    return [
        _of_workload(row.id, "training", family, row.workload, row.measured_seconds)
        for row, family in zip(inputs.read_table(path), families, strict=True)
    ]


def microbenchmarks() -> list[Case]:
    """All but the serving rows and those of models that the built-in transformer cannot express."""
    makers = {"matmul": _matmul, "hbm_copy": _copy, "all_gather": _gather, "decode": _decode}
    makers |= dict.fromkeys(("all_reduce", "all_reduce_dcn"), _reduce)
    rows = csv.DictReader((DATA / "microbenchmarks.csv").read_text().splitlines())
    wanted = (r for r in rows if r["op"] in makers and (r["op"] != "decode" or "llama" in r["id"]))
    return [makers[row["op"]](row, float(row["value"])) for row in wanted]


def _one_device(row: dict[str, str]) -> Fleet:
    return Fleet(parse_slice("tpu7x-2" if row["chip"] == "tpu7x" else f"{row['chip']}-1"), 1)


def _matmul(row: dict[str, str], value: float) -> Case:
    m, k, n = map(int, row["shape_or_bytes"].split("x"))
    given, made = (jnp.int8, jnp.int32) if row["dtype"] == "int8" else (jnp.bfloat16,) * 2
    shapes = jax.ShapeDtypeStruct((m, k), given), jax.ShapeDtypeStruct((k, n), given)
    fleet = _one_device(row)
    seconds = value / 1e6 if row["unit"] == "us" else 2 * m * k * n / value / 1e12
    price = _pricer(
        fleet, lambda a, b: jnp.dot(a, b, preferred_element_type=made), shapes, devices=(0,)
    )
    extra_seconds = HOST_TIMING_SECONDS if "host" in row["id"] else 0
    return Case(
        id=row["id"],
        group="matmul",
        fleet=fleet,
        measured_seconds=seconds,
        price=price,
        extra_seconds=extra_seconds,
    )


def _copy(row: dict[str, str], gb_per_second: float) -> Case:
    size_bytes = int(row["shape_or_bytes"])
    fleet = _one_device(row)
    array = jax.ShapeDtypeStruct((size_bytes // 2048, 1024), jnp.bfloat16)
    price = _pricer(fleet, jnp.negative, (array,), devices=(0,))
    seconds = 2 * size_bytes / gb_per_second / 1e9  # read, and written
    return Case(id=row["id"], group="copy", fleet=fleet, measured_seconds=seconds, price=price)


def _collective(
    row: dict[str, str],
    fleet: Fleet,
    groups: np.ndarray,
    body: Callable,
    shard_bytes: int,
    seconds: float,
) -> Case:
    mesh = AbstractMesh(groups.shape, ("groups", "members"), (AxisType.Auto,) * 2)
    spec = P(("groups", "members"))
    function = jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    shape = (groups.size, shard_bytes // 256, 128)
    shards = jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(mesh, spec))
    price = _pricer(fleet, function, (shards,), tuple(groups.ravel().tolist()))
    return Case(
        id=row["id"], group="collective", fleet=fleet, measured_seconds=seconds, price=price
    )


def _gather(row: dict[str, str], value: float) -> Case:
    """On v5e the groups lie along the second axis. On TPU7x each is one core of a host's chips."""
    fleet = Fleet(parse_slice(f"{row['chip']}-{row['topology']}"), 1)
    ids = np.arange(fleet.devices)
    keys = fleet.coords_of(ids)[:, 0] if row["chip"] == "v5e" else 2 * fleet.host_of(ids) + ids % 2
    groups = np.argsort(keys, kind="stable").reshape(len(set(keys)), -1)
    if row["unit"] == "us":
        shard_bytes = int(row["shape_or_bytes"])
        seconds = value / 1e6
    else:  # a share of both links' rate, for large sizes
        shard_bytes = 2**22
        seconds = shard_bytes * (groups.shape[1] - 1) / (2 * 45e9 * value)
    return _collective(
        row, fleet, groups, lambda x: jax.lax.all_gather(x, "members"), shard_bytes, seconds
    )


def _reduce(row: dict[str, str], gb_per_second: float) -> Case:
    """The source does not say how many slices its DCN row used. Two are assumed."""
    slices = 2 if row["op"] == "all_reduce_dcn" else 1
    fleet = Fleet(parse_slice("v6e-256"), slices)
    size_bytes = int(row["shape_or_bytes"]) // slices
    ids = np.arange(fleet.devices).reshape(slices, -1)
    groups = ids.T if slices > 1 else ids
    seconds = 2 * size_bytes * (1 - 1 / groups.shape[1]) / gb_per_second / 1e9
    return _collective(
        row, fleet, groups, lambda x: jax.lax.psum(x, "members"), size_bytes, seconds
    )


def _decode(row: dict[str, str], steps_per_second: float) -> Case:
    batch, context = map(int, re.findall(r"\d+", row["shape_or_bytes"]))
    job = {"model": "llama3.1-70b", "task": "decode", "tpu": "v5e-16", "weight_dtype": "int8"}
    workload = inputs.make_workload(job | {"batch": batch, "seq_len": context})
    return _of_workload(row["id"], "decode", "llama", workload, 1 / steps_per_second)


def summarize(errors: list[float]) -> str:
    sizes = list(map(abs, errors))
    return f"{len(sizes)} | {math.fsum(sizes) / len(sizes):.1%} | {max(sizes):.1%}"
