"""Checks that a fault names parts that the fleet has."""

from dataclasses import replace

import numpy as np

from byways.cluster.config.schema import Config
from byways.cluster.errors import ConfigError
from byways.cluster.faults import FABRIC_KINDS, Fault, parse_fault
from byways.cluster.network.impairments import check_fault
from byways.cluster.network.links import Links


def checked_fault(text: str, config: Config) -> Fault:
    fault = parse_fault(text)
    shape = config.hardware.shape
    links = Links(config.hardware, config.network)
    fault.check_below("slice", config.hardware.slices)
    fault.check_below("host", shape.hosts)
    fault.check_below("chip", shape.chips)
    if fault.kind in FABRIC_KINDS:
        check_fault(replace(fault, host=None), links.dcn.setup.fabric)
    if fault.kind == "dcn-partition" and config.hardware.slices == 1:
        raise ConfigError(
            f"fault '{text}': a fleet of one slice has no other to be cut off from; raise --slices"
        )
    if fault.kind == "cube-down" and not (shape.chip.torus_rank == 3 and all(shape.wraps)):
        raise ConfigError(
            f"fault '{text}': {shape.name} is not made of 4x4x4 cubes; use slice-down"
        )
    if fault.axis is not None and fault.chip is not None:
        node = np.ravel_multi_index(shape.chip_coords[fault.chip], shape.sides)
        if links.torus().neighbours[node, 2 * fault.axis] < 0:
            raise ConfigError(
                f"fault '{text}': chip {fault.chip} is at {shape.chip_coords[fault.chip].tolist()} "
                f"of {shape.topology_text}, and no link leads up that axis; name its neighbour"
            )
    return fault


def check_faults(config: Config) -> Config:
    Links(config.hardware, config.network).torus()  # a twist may be impossible
    for text in config.faults:
        checked_fault(text, config)
    return config
