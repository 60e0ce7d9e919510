"""Reads a partitioned module into `cost.ir`."""

import contextlib
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import chlo, sdy, stablehlo

from byways.cluster.errors import UnsupportedError
from byways.programs.compiler import locations, modules, mosaic, pallas_branches
from byways.programs.compiler.cpu_matmuls import f32_passes, uses_mxu
from byways.programs.cost.ir import Axis, Block, Op, Port, Program, Tensor, groups_along
from byways.programs.cost.kinds import HAND_SCHEDULED, MATMULS
from byways.programs.dtypes import TOKEN, dtype_name

_RETURNS = ("func.return", "stablehlo.return", "sdy.return")
_OWN_RULES = ("chlo.ragged_dot", "chlo.top_k")  # their decompositions are far slower

# The attributes that are kept as they are. `_Reader._attribute` renames or decodes some others.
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
_MARKERS = ("LayoutConstraint", "Sharding", "xla_metadata")  # custom calls that return their input
_ARGUMENT_NAME = re.compile(r'loc\("([^"]*)"\)')
_FRONTEND = "mhlo.frontend_attributes"
_LAYOUT = re.compile(r'"\{([\d,]+)')

_Scope = dict[Any, Tensor]  # by MLIR value


def read_program(module: Any) -> Program:
    """Partitions `module` in place, and reads it."""
    pallas_branches.keep_kernels(module)
    problem = modules.partition(module)
    caveats = []
    if problem:
        caveats.append(f"sharding and collectives, because {problem}")
    if modules.Meshes(module).count > 1:
        caveats.append("communication between arrays that are sharded on different meshes")
    return _Reader(module).program(tuple(caveats))


class _Reader:
    """Turns one module's MLIR into plain data, inlining calls and dropping repeated operations."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._symbols = ir.SymbolTable(module.operation)
        self._meshes = modules.Meshes(module)
        self._devices = modules.integer(module.operation, "mhlo.num_partitions", 1)
        self._devices *= modules.integer(module.operation, "mhlo.num_replicas", 1)
        self._types: dict[Any, tuple[str, tuple[int, ...]]] = {}
        self._origin = cache(locations.origin)  # a loop that is unrolled repeats its locations
        self._caller = locations.Origin()  # of the call that is being inlined
        self._transposes: dict[Tensor, Op] = {}  # by their results
        self._seen: dict[Any, tuple[Tensor, ...]] = {}  # the results of this block's operations

    def program(self, caveats: tuple[str, ...]) -> Program:
        main = self._symbols["main"]
        signature = main.attributes["function_type"].value
        arguments = self._ports(main, "arg_attrs", signature.inputs)
        results = self._ports(main, "res_attrs", signature.results)
        reused = _reused_arguments(main, arguments, results)
        names = (_ARGUMENT_NAME.match(str(a.location)) for a in main.regions[0].blocks[0].arguments)
        arguments = tuple(
            replace(port, name=name[1] if name else "", donated=index in reused)
            for index, (port, name) in enumerate(zip(arguments, names, strict=True))
        )
        attributes = self._module.operation.attributes
        name = attributes["sym_name"].value if "sym_name" in attributes else "main"
        program = Program(
            name=name,
            devices=self._devices,
            arguments=arguments,
            results=results,
            body=Block((), (), ()),
            caveats=caveats,
        )
        try:
            body = self._block(main.regions[0].blocks[0], [port.tensor for port in arguments], {})
        except Exception as error:  # a gap in the reader must not stop a program that can run
            return program.without_body(error)
        return replace(program, body=body)

    def _ports(self, main: Any, name: str, types: Sequence[Any]) -> tuple[Port, ...]:
        ports = []
        for type_, port in zip(types, modules.port_attributes(main, name, len(types)), strict=True):
            tensor = self._tensor(type_, port.get("sdy.sharding"))
            order = tuple(reversed(range(len(tensor.shape))))
            if layout := _LAYOUT.match(str(port.get("mhlo.layout_mode"))):
                order = tuple(map(int, layout[1].split(",")))
            memory = port["mhlo.memory_kind"].value if "mhlo.memory_kind" in port else "device"
            ports.append(Port(tensor, memory_kind=memory, donated=False, minor_to_major=order))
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
        seen_outside = self._seen
        self._seen = {}
        try:
            results = self._inline(block, arguments, outer, ops)
        finally:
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
        """Appends what `op` stands for to `ops`, and returns its results."""
        name = op.name
        attributes = op.attributes
        if name == "stablehlo.composite" and attributes["name"].value in _OWN_RULES:
            name = attributes["name"].value
        if name in ("func.call", "stablehlo.composite"):
            callee = attributes["callee" if name == "func.call" else "decomposition"].value
            with self._within(op):
                return self._inline(self._symbols[callee].regions[0].blocks[0], inputs, {}, ops)
        outputs = tuple(map(self._tensor, op.results.types, modules.result_shardings(op)))
        if name in ("sdy.manual_computation", "sdy.named_computation"):
            with self._within(op):
                return self._inline_region(op, inputs, outputs, scope, ops)
        try:
            read = self._plain_op(op, name.partition(".")[2], inputs, outputs, scope)
            key = None if read.blocks or read.kind == "custom_call" else (inputs, _settings(op))
        except Exception:  # the price then lists it, as it does any call that it does not know
            read = Op("custom_call", inputs, outputs, {"target": name})
            key = None
        if read.kind == "transpose" and (original := self._undone(read)) is not None:
            return (original,)
        if key is not None:  # XLA computes the same thing only once
            if key in self._seen:
                return self._seen[key]
            self._seen[key] = read.outputs
        origin = self._origin(_located(op).location).within(self._caller)
        ops.append(replace(read, source=origin.source, scope=origin.scope))
        return read.outputs

    @contextlib.contextmanager
    def _within(self, call: Any) -> Iterator[None]:
        """For reading the body of a call or a `shard_map`, whose names go on from its own."""
        outer_caller = self._caller
        self._caller = locations.origin(call.location).within(outer_caller)
        try:
            yield
        finally:
            self._caller = outer_caller

    def _undone(self, transpose: Op) -> Tensor | None:
        """Notes a transpose. If it undoes an earlier one, returns the value before both."""
        result = transpose.outputs[0]
        self._transposes[result] = transpose
        if (earlier := self._transposes.get(transpose.inputs[0])) is None:
            return None
        order = [earlier.attributes["permutation"][d] for d in transpose.attributes["permutation"]]
        original = earlier.inputs[0]
        return original if order == sorted(order) and original.sharding == result.sharding else None

    def _plain_op(
        self,
        op: Any,
        kind: str,
        inputs: tuple[Tensor, ...],
        outputs: tuple[Tensor, ...],
        scope: _Scope,
    ) -> Op:
        """An operation that is not inlined."""
        attributes = self._attributes(op, kind)
        if _FRONTEND in op.attributes and HAND_SCHEDULED in op.attributes[_FRONTEND]:
            attributes[HAND_SCHEDULED] = True
        blocks: tuple[Block, ...] = ()
        if kind == "constant" and outputs[0].global_shape == () and "int" in outputs[0].dtype:
            value = int(op.attributes["value"].get_splat_value().value)
            outputs = (replace(outputs[0], constant=value),)
        elif kind in ("while", "case", "if"):
            carried = [replace(tensor) for tensor in outputs] if kind == "while" else []
            blocks = tuple(self._block(region.blocks[0], carried, scope) for region in op.regions)
        elif kind == "custom_call":
            kind = _custom_call_kind(attributes)
            if kind == "ragged_all_to_all":
                config = op.attributes[modules.backend_config_name(op)]
                attributes["groups"] = self._replica_groups(config["replica_groups"])
            elif attributes["target"] == "tpu_custom_call":
                attributes |= mosaic.kernel_attributes(op, inputs, outputs)
        elif kind in MATMULS and uses_mxu(op) and not _is_batched_matvec(kind, inputs, attributes):
            attributes["f32_passes"] = f32_passes(op)
            attributes["has_algorithm"] = "algorithm" in op.attributes
        elif kind == "reduce" and len(outputs) == 1 and _keeps_size(inputs[0], outputs[0]):
            return Op("reshape", inputs[:1], outputs)
        elif kind == "dot_general":
            kind = "reduce" if attributes["contracting"] else "multiply"
        return Op(kind, inputs, outputs, attributes, blocks)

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
        kept: dict[str, Any] = {}
        for name in op.attributes:
            if name != "value":  # a constant's, which the bindings cannot always give
                kept |= self._attribute(op, kind, name)
        return kept

    def _attribute(self, op: Any, kind: str, name: str) -> dict[str, Any]:
        """What pricing needs of one attribute, as entries for `Op.attributes`."""
        value = op.attributes[name]
        if name in _INTEGERS:
            return {name: value.value}
        if name in _INTEGER_LISTS:
            return {name: tuple(value)}
        if name in _AXIS_LISTS:
            mesh = sdy.TensorShardingAttr(op.attributes["out_sharding"]).mesh_or_ref
            return {"axes": self._named_axes(str(value), mesh)}
        match name:
            case "replica_groups":
                return {"groups": self._replica_groups(value)}
            case "source_target_pairs":
                return {"pairs": np.array(value).reshape(-1, 2)}
            case "output_operand_aliases":
                aliases = map(stablehlo.OutputOperandAlias, value)
                return {"aliases": {sum(a.output_tuple_indices): a.operand_index for a in aliases}}
            case "dimension_numbers" if kind == "gather":
                return {"index_dimension": stablehlo.GatherDimensionNumbers(value).index_vector_dim}
            case "scatter_dimension_numbers":
                numbers = stablehlo.ScatterDimensionNumbers(value)
                return {"index_dimension": numbers.index_vector_dim}
            case "mhlo.backend_config" if "recall_target" in value:
                recall = value["recall_target"].value
                return {"recall_target": recall, "dimension": value["reduction_dim"].value}
            case "ragged_dot_dimension_numbers" | "composite_attributes" if kind == "ragged_dot":
                return _ragged_dimensions(value)
            case "byways.counter":
                return {"counter": value.value}
            case "call_target_name":
                return {"target": value.value}
            case "comparison_direction":
                return {"direction": stablehlo.ComparisonDirectionAttr(value).value}
            case "mhlo.frontend_attributes" if "_xla_buffer_placement" in value:
                return {"placement": value["_xla_buffer_placement"].value}
            case "dot_dimension_numbers":
                return _dot_dimensions(value)
            case "dimension_numbers" if kind == "convolution":
                return _convolution_dimensions(value, kernel_shape=op.operands[1].type.shape)
        return {}

    def _named_axes(self, text: str, mesh: Any) -> tuple[Axis, ...]:
        """Shardy's lists of axes have no Python classes, so they are read from their text."""
        # By each name as MLIR prints it: escaped, and here without its quotes.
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


def _located(op: Any) -> Any:
    """`op`, or its first reader if it is a collective located only by an argument's name."""
    if not op.operation.name.startswith("sdy.") or locations.origin(op.location).source:
        return op
    readers = (use.owner for result in op.results for use in result.uses)
    return next(map(_located, readers), op)


def _settings(op: Any) -> tuple[Any, ...]:
    """All that an operation's results depend on, besides its name and its inputs."""
    if modules.is_complex_constant(op):
        return (op,)
    combiner = tuple(inner.name for region in op.regions for inner in region.blocks[0].operations)
    attributes = op.attributes
    return (op.name, combiner, *(attributes[name] for name in attributes), *op.results.types)


def _reused_arguments(main: Any, arguments: Sequence[Port], results: Sequence[Port]) -> set[int]:
    """JAX pairs some donated arguments with results. XLA pairs the rest by their shards' sizes."""

    def room(port: Port) -> tuple[str, int]:
        return port.memory_kind, port.tensor.size_bytes

    ports = list(enumerate(modules.port_attributes(main, "arg_attrs", len(arguments))))
    aliases = {i: p["tf.aliasing_output"].value for i, p in ports if "tf.aliasing_output" in p}
    taken = set(aliases.values())
    spare = Counter(room(port) for index, port in enumerate(results) if index not in taken)
    reused = set(aliases)
    for index, port in ports:
        if "jax.buffer_donor" in port and spare[room(arguments[index])]:
            spare[room(arguments[index])] -= 1
            reused.add(index)
    return reused


def _dot_dimensions(attribute: Any) -> dict[str, Any]:
    numbers = stablehlo.DotDimensionNumbers(attribute)
    return {
        "contracting": tuple(numbers.lhs_contracting_dimensions),
        "batching": tuple(numbers.lhs_batching_dimensions),
        "rhs_contracting": tuple(numbers.rhs_contracting_dimensions),
        "rhs_batching": tuple(numbers.rhs_batching_dimensions),
    }


def _ragged_dimensions(attribute: Any) -> dict[str, Any]:
    """A composite lists batching, then contracting dimensions, each of the left side first."""
    if isinstance(attribute, ir.DictAttr):
        contracting = attribute["ragged_dot_dimension_numbers"][3]
    else:
        contracting = chlo.RaggedDotDimensionNumbers(attribute).rhs_contracting_dimensions
    return {"rhs_contracting": tuple(map(int, contracting))}


def _keeps_size(operand: Tensor, result: Tensor) -> bool:
    return math.prod(operand.global_shape) == math.prod(result.global_shape)


def _is_batched_matvec(kind: str, inputs: Sequence[Tensor], attributes: dict[str, Any]) -> bool:
    """XLA turns one into a product and a sum, on the vector unit."""
    if kind != "dot_general" or not attributes["batching"]:
        return False
    shared_rank = len(attributes["batching"]) + len(attributes["contracting"])
    return any(len(tensor.shape) == shared_rank for tensor in inputs)


def _convolution_dimensions(attribute: Any, kernel_shape: Sequence[int]) -> dict[str, Any]:
    numbers = stablehlo.ConvDimensionNumbers(attribute)
    sizes = (kernel_shape[dim] for dim in numbers.kernel_spatial_dimensions)
    window = dict(zip(numbers.input_spatial_dimensions, sizes, strict=True))
    return {
        "kernel_output_dimension": numbers.kernel_output_feature_dimension,
        "window_dimensions": [window.get(dim, 1) for dim in range(len(kernel_shape))],
    }


def _custom_call_kind(attributes: dict[str, Any]) -> str:
    """Some custom calls stand for operations that have a kind of their own here."""
    match attributes["target"]:
        case "annotate_device_placement":
            return "to_host" if "host" in attributes["placement"] else "to_device"
        case "ragged_all_to_all":
            return "ragged_all_to_all"
        case "AllocateBuffer":
            return "constant"
        case target if target in _MARKERS:
            return "view"
    return "custom_call"


def _minor_axes(axes: tuple[Axis, ...], parts: int) -> tuple[Axis, ...]:
    """The last of `axes`, as many as cut a dimension into `parts`. Manual axes come first."""
    kept: list[Axis] = []
    for axis in reversed(axes):
        if parts > 1:
            kept.insert(0, axis)
            parts //= axis.size
    return tuple(kept)
