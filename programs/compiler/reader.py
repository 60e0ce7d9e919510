"""Reads a partitioned module into `cost.ir`."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy, stablehlo

from byways.cluster.errors import UnsupportedError
from byways.programs.compiler import modules
from byways.programs.cost.ir import Axis, Block, Op, Port, Program, Tensor, groups_along
from byways.programs.cost.splash import splash_cost
from byways.programs.dtypes import TOKEN, dtype_name

_RETURNS = ("func.return", "stablehlo.return", "sdy.return")
_OWN_RULES = ("chlo.ragged_dot", "chlo.top_k")  # their decompositions are far slower
_INTEGERS = ("dimension", "iota_dimension", "feature_group_count", "batch_group_count")
_INTEGER_LISTS = (
    "broadcast_dimensions",
    "dimensions",
    "edge_padding_low",
    "start_indices",
    "strides",
    "window_strides",
    "permutation",
    "window_dimensions",
)
_AXIS_LISTS = ("gathering_axes", "slicing_axes", "reduction_axes", "reduce_scatter_axes", "params")
_AXIS_REF = re.compile(r'"((?:[^"\\]|\\.)*)"(?::\((\d+)\)(\d+))?')
_COST_ESTIMATE = re.compile(r'"cost_estimate": *(\{[^}]*\})')
_MARKERS = ("LayoutConstraint", "Sharding", "xla_metadata")  # custom calls that return their input
_ARGUMENT_NAME = re.compile(r'loc\("([^"]*)"\)')
_FILE_LINE = re.compile(r'"([^"]+)":(\d+):\d+')

_Scope = dict[Any, Tensor]  # by MLIR value


def read_program(module: Any) -> Program:
    """Partitions `module` in place, and reads it."""
    problem = modules.partition(module)
    caveats: tuple[str, ...] = (f"sharding and collectives, because {problem}",) if problem else ()
    if modules.Meshes(module).count > 1:
        caveats += ("communication between arrays that are sharded on different meshes",)
    return _Reader(module).program(caveats)


class _Reader:
    def __init__(self, module: Any) -> None:
        self._module = module
        self._symbols = ir.SymbolTable(module.operation)
        self._meshes = modules.Meshes(module)
        self._devices = modules.integer(module.operation, "mhlo.num_partitions", 1)
        self._devices *= modules.integer(module.operation, "mhlo.num_replicas", 1)
        self._types: dict[Any, tuple[str, tuple[int, ...]]] = {}
        self._sources: dict[Any, str] = {}
        self._seen: dict[Any, tuple[Tensor, ...]] = {}  # the results of this block's operations

    def program(self, caveats: tuple[str, ...]) -> Program:
        main = self._symbols["main"]
        signature = main.attributes["function_type"].value
        arguments = self._ports(main, "arg_attrs", signature.inputs)
        results = self._ports(main, "res_attrs", signature.results)
        names = (_ARGUMENT_NAME.match(str(a.location)) for a in main.regions[0].blocks[0].arguments)
        arguments = tuple(
            replace(port, name=name[1] if name else "")
            for port, name in zip(arguments, names, strict=True)
        )
        body = self._block(main.regions[0].blocks[0], [port.tensor for port in arguments], {})
        attributes = self._module.operation.attributes
        name = attributes["sym_name"].value if "sym_name" in attributes else "main"
        return Program(name, self._devices, arguments, results, body, caveats)

    def _ports(self, main: Any, name: str, types: Sequence[Any]) -> tuple[Port, ...]:
        ports = []
        for type_, port in zip(types, modules.port_attributes(main, name, len(types)), strict=True):
            tensor = self._tensor(type_, port.get("sdy.sharding"))
            order = tuple(reversed(range(len(tensor.shape))))
            if layout := re.match(r'"\{([\d,]+)', str(port.get("mhlo.layout_mode"))):
                order = tuple(map(int, layout[1].split(",")))
            memory = port["mhlo.memory_kind"].value if "mhlo.memory_kind" in port else "device"
            donated = "tf.aliasing_output" in port or "jax.buffer_donor" in port
            ports.append(Port(tensor, memory, donated, order))
        return tuple(ports)

    def _tensor(self, type_: Any, sharding: Any) -> Tensor:
        if type_ not in self._types:
            if not isinstance(type_, ir.RankedTensorType):
                self._types[type_] = (TOKEN, ())
            elif type_.has_static_shape:
                self._types[type_] = (dtype_name(str(type_.element_type)), tuple(type_.shape))
            else:
                raise UnsupportedError(f"the dynamic shape {type_}; give every dimension a size")
        dtype, shape = self._types[type_]
        return Tensor(dtype, shape, self._meshes.sharding(sharding, len(shape)))

    def _block(self, block: Any, arguments: Sequence[Tensor], outer: _Scope) -> Block:
        ops: list[Op] = []
        seen_outside, self._seen = self._seen, {}
        results = self._inline(block, arguments, outer, ops)
        self._seen = seen_outside
        return Block(tuple(arguments), tuple(ops), results)

    def _inline(
        self, block: Any, arguments: Sequence[Tensor], scope: _Scope, ops: list[Op]
    ) -> tuple[Tensor, ...]:
        """Appends `block`'s operations to `ops`, and returns its results."""
        scope.update(zip(block.arguments, arguments, strict=True))
        for view in block.operations:
            op = view.operation
            inputs = tuple(scope[value] for value in op.operands)
            if op.name in _RETURNS:
                return inputs
            scope.update(zip(op.results, self._op(op, inputs, scope, ops), strict=True))
        raise AssertionError("a block has no terminator")

    def _op(
        self, op: Any, inputs: tuple[Tensor, ...], scope: _Scope, ops: list[Op]
    ) -> tuple[Tensor, ...]:
        name, attributes = op.name, op.attributes
        if name == "stablehlo.composite" and attributes["name"].value in _OWN_RULES:
            name = attributes["name"].value
        if name in ("func.call", "stablehlo.composite"):
            callee = attributes["callee" if name == "func.call" else "decomposition"].value
            return self._inline(self._symbols[callee].regions[0].blocks[0], inputs, {}, ops)
        outputs = tuple(map(self._tensor, op.results.types, modules.result_shardings(op)))
        if name in ("sdy.manual_computation", "sdy.named_computation"):
            return self._inline_region(op, inputs, outputs, scope, ops)
        kind = name.partition(".")[2]
        if kind == "constant" and outputs[0].global_shape == () and "int" in outputs[0].dtype:
            outputs = (
                replace(outputs[0], constant=int(attributes["value"].get_splat_value().value)),
            )
        blocks: tuple[Block, ...] = ()
        if kind in ("while", "case", "if"):
            carried = [replace(tensor) for tensor in outputs] if kind == "while" else []
            blocks = tuple(self._block(region.blocks[0], carried, scope) for region in op.regions)
        found = self._attributes(op, kind)
        if kind == "custom_call":
            kind = _custom_call_kind(found)
            if "kernel_name" in attributes and "cost_estimate" not in found:
                cost = splash_cost(attributes["kernel_name"].value, inputs, outputs)
                found |= {"cost_estimate": cost} if cost else {}
        elif kind == "dot_general":
            kind = _dot_kind(found, inputs)
        if not blocks and kind != "custom_call":  # XLA computes the same thing only once
            combiner = "".join(inner.name for r in op.regions for inner in r.blocks[0].operations)
            settings = (*(attributes[key] for key in attributes), *op.results.types)
            if (
                earlier := self._seen.setdefault((name, inputs, combiner, settings), outputs)
            ) is not outputs:
                return earlier
        ops.append(Op(kind, inputs, outputs, found, blocks, self._source(op)))
        return outputs

    def _inline_region(
        self,
        op: Any,
        inputs: tuple[Tensor, ...],
        outputs: tuple[Tensor, ...],
        scope: _Scope,
        ops: list[Op],
    ) -> tuple[Tensor, ...]:
        """Inside `shard_map` the same shards go by other shapes, so a `view` joins the two."""
        block = op.regions[0].blocks[0]
        inner = []
        for outer, argument in zip(inputs, block.arguments, strict=True):
            whole = self._tensor(argument.type, None)
            sharding = tuple(
                _minor_axes(axes, size // local if local else 1)
                for axes, size, local in zip(outer.sharding, whole.shape, outer.shape, strict=True)
            )
            inner.append(replace(whole, sharding=sharding, constant=outer.constant))
            ops.append(Op("view", (outer,), (inner[-1],)))
        for result, output in zip(self._inline(block, inner, scope, ops), outputs, strict=True):
            ops.append(Op("view", (result,), (output,)))
        return outputs

    def _attributes(self, op: Any, kind: str) -> dict[str, Any]:
        if not len(attributes := op.attributes):
            return {}
        found: dict[str, Any] = {}
        for name in attributes:
            if name in _INTEGERS:
                found[name] = attributes[name].value
            elif name in _INTEGER_LISTS:
                found[name] = tuple(attributes[name])
            elif name in _AXIS_LISTS:
                mesh = sdy.TensorShardingAttr(attributes["out_sharding"]).mesh_or_ref
                found["axes"] = self._named_axes(str(attributes[name]), mesh)
            elif name == "replica_groups":
                found["groups"] = self._replica_groups(attributes[name])
            elif name == "source_target_pairs":
                found["pairs"] = np.array(attributes[name]).reshape(-1, 2)
            elif name == "call_target_name":
                found["target"] = attributes[name].value
            elif name == "comparison_direction":
                found["direction"] = stablehlo.ComparisonDirectionAttr(attributes[name]).value
            elif name == "dot_dimension_numbers":
                numbers = stablehlo.DotDimensionNumbers(attributes[name])
                found["contracting"] = tuple(numbers.lhs_contracting_dimensions)
                found["batching"] = tuple(numbers.lhs_batching_dimensions)
            elif name == "backend_config" and isinstance(attributes[name], ir.StringAttr):
                if match := _COST_ESTIMATE.search(attributes[name].value_bytes.decode("latin-1")):
                    found["cost_estimate"] = json.loads(match[1])
            elif name == "mhlo.frontend_attributes" and "_xla_buffer_placement" in attributes[name]:
                found["placement"] = attributes[name]["_xla_buffer_placement"].value
            elif name == "precision_config" and kind != "ragged_dot":
                found["precision"] = stablehlo.PrecisionAttr(attributes[name][0]).value
            elif name == "dimension_numbers" and kind == "convolution":
                numbers = stablehlo.ConvDimensionNumbers(attributes[name])
                found["kernel_output_dimension"] = numbers.kernel_output_feature_dimension
                sizes = (op.operands[1].type.shape[d] for d in numbers.kernel_spatial_dimensions)
                window = dict(zip(numbers.input_spatial_dimensions, sizes, strict=True))
                found["window_dimensions"] = [window.get(d, 1) for d in range(len(window) + 2)]
        return found

    def _named_axes(self, text: str, mesh: Any) -> tuple[Axis, ...]:
        """Shardy's lists of axes have no Python classes, so they are read from their text."""
        axes = {
            str(ir.StringAttr.get(name))[1:-1]: a for name, a in self._meshes.axes(mesh).items()
        }
        found = (
            modules.sub_axis(axes[name], int(pre_size), int(size)) if size else axes[name]
            for name, pre_size, size in _AXIS_REF.findall(text)
        )
        return tuple(axis for axis in found if axis.size > 1)

    def _replica_groups(self, attribute: Any) -> Any:
        if isinstance(attribute, ir.DenseIntElementsAttr):
            groups = np.array(attribute)
            return groups if groups.size else np.arange(self._devices)[None]
        by_axes = stablehlo.ReplicaGroupMeshAxesAttr(attribute)
        return groups_along(self._named_axes(str(by_axes.axes), by_axes.mesh), self._devices)

    def _source(self, op: Any) -> str:
        location = op.location
        if location not in self._sources:
            match = _FILE_LINE.search(str(location))
            self._sources[location] = f"{match[1]}:{match[2]}" if match else ""
        return self._sources[location]


def _dot_kind(found: dict[str, Any], inputs: tuple[Tensor, ...]) -> str:
    """An einsum that is only a product, or a sum of products, does not use the MXU."""
    ranks = {len(side.shape) for side in inputs}
    if not found["contracting"]:
        return "multiply"
    return (
        "reduce" if ranks == {len(found["contracting"]) + len(found["batching"])} else "dot_general"
    )


def _custom_call_kind(found: dict[str, Any]) -> str:
    if found["target"] == "annotate_device_placement":
        return "to_host" if "host" in found["placement"] else "to_device"
    if found["target"] in _MARKERS:
        return "view"
    if found["target"] == "ragged_all_to_all" and "groups" in found:
        return "ragged_all_to_all"
    return "constant" if found["target"] == "AllocateBuffer" else "custom_call"


def _minor_axes(axes: tuple[Axis, ...], parts: int) -> tuple[Axis, ...]:
    """The last of `axes`, as many as cut a dimension into `parts`. Manual axes come first."""
    kept: list[Axis] = []
    for axis in reversed(axes):
        if parts > 1:
            kept.insert(0, axis)
            parts //= axis.size
    return tuple(kept)
