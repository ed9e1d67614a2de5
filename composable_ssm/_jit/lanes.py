"""SIMD vectors of `LANE_COUNT` floats for kernels, with ``+``, ``-`` and ``*``.

A loop over a few states that LLVM vectorizes spends most of its time on alias checks and on the
scalar remainder. A loop over explicit vectors in padded arrays has neither. An operand may be a
float, which applies to every lane. An ``index`` is that of the first lane in a C-contiguous array,
as an integer or a tuple of nonnegative integers.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import extending
from numba.core import cgutils, types
from numba.extending import lower_builtin, models, register_model, type_callable

# Two AVX2 registers, which hides the latency of a chain of additions.
LANE_COUNT = 8

# numba's annotations wrongly make callers of an intrinsic pass its typing context.
intrinsic: Any = extending.intrinsic

_VECTOR = ir.VectorType(ir.DoubleType(), LANE_COUNT)
_ALIGNMENT = ir.IntType(32)(8)


class _LanesType(types.Type):
    pass


_LANES = _LanesType("Lanes")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes_type: Any) -> None:
        super().__init__(manager, lanes_type, _VECTOR)


def _broadcast(builder: Any, value: Any) -> Any:
    if isinstance(value.type, ir.VectorType):
        return value
    empty = ir.VectorType(value.type, LANE_COUNT)(None)
    first_lane = builder.insert_element(empty, value, ir.IntType(32)(0))
    return builder.shuffle_vector(
        first_lane, empty, ir.VectorType(ir.IntType(32), LANE_COUNT)(None)
    )


def _register_operator(instruction: str, *operators: Any) -> None:
    operand_types = [(_LANES, _LANES), (_LANES, types.float64), (types.float64, _LANES)]

    def build_typer(context: Any) -> Any:
        return lambda left, right: _LANES if (left, right) in operand_types else None

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        vectors = [_broadcast(builder, value) for value in operands]
        # No reassociation, with which LLVM moves hoisted products back into inner loops.
        return getattr(builder, instruction)(*vectors, flags=["contract"])

    for function in operators:
        type_callable(function)(build_typer)
        for pair in operand_types:
            lower_builtin(function, *pair)(generate)


_register_operator("fadd", operator.add, operator.iadd)
_register_operator("fsub", operator.sub, operator.isub)
_register_operator("fmul", operator.mul, operator.imul)


def _call_llvm_intrinsic(builder: Any, name: str, return_type: Any, *arguments: Any) -> Any:
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}")
    return builder.call(function, arguments)


def _locate(context: Any, builder: Any, signature: Any, arguments: Any) -> tuple[Any, Any]:
    """Return the address of ``array[index]``, and the number of items from there to the end."""
    array_type, index_type = signature.args[:2]
    array, index = arguments[:2]
    get_position = context.data_model_manager[array_type].get_field_position
    offset = index
    if isinstance(index_type, types.BaseTuple):
        width = builder.extract_value(array, [get_position("shape"), 1])
        offset = builder.mul(builder.extract_value(index, 0), width, flags=["nsw"])
        offset = builder.add(offset, builder.extract_value(index, 1), flags=["nsw"])
    data = builder.extract_value(array, get_position("data"))
    address = builder.bitcast(builder.gep(data, [offset], inbounds=True), _VECTOR.as_pointer())
    return address, builder.sub(builder.extract_value(array, get_position("nitems")), offset)


def _build_mask(builder: Any, item_count: Any) -> Any:
    lane_indices = ir.VectorType(item_count.type, LANE_COUNT)(list(range(LANE_COUNT)))
    return builder.icmp_signed("<", lane_indices, _broadcast(builder, item_count))


def _branch_on_bounds(builder: Any, item_count: Any) -> Any:
    """Branch on whether a whole vector fits, since masked loads and stores are much slower."""
    return builder.if_else(builder.icmp_signed(">=", item_count, item_count.type(LANE_COUNT)))


def _build_signature(return_type: Any, array: Any, *value: Any) -> Any:
    """Return the signature of a load or store; None, a typing error, for an unsupported array."""
    if array.layout != "C" or array.dtype != types.float64 or array.ndim > 2:
        return None
    index = types.intp if array.ndim == 1 else types.UniTuple(types.intp, 2)
    return return_type(array, index, *value)


@intrinsic
def zero_lanes(typing_context: Any) -> Any:
    """Return a vector of zeros."""
    return _LANES(), lambda *_: _VECTOR(None)


@intrinsic
def sum_lanes(typing_context: Any, vector: Any) -> Any:
    """Return the sum of the lanes of ``vector``."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        name = f"vector.reduce.fadd.v{LANE_COUNT}f64"
        return _call_llvm_intrinsic(
            builder, name, ir.DoubleType(), ir.DoubleType()(-0.0), *arguments
        )

    return types.float64(_LANES), generate


@intrinsic
def load_lanes(typing_context: Any, array: Any, index: Any) -> Any:
    """Return the vector at ``index``, which must lie wholly inside ``array``."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_locate(context, builder, signature, arguments)[0], align=8)

    return _build_signature(_LANES, array), generate


@intrinsic
def store_lanes(typing_context: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store ``vector`` at ``index``, where it must lie wholly inside ``array``."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _locate(context, builder, signature, arguments)[0], align=8)

    return _build_signature(types.void, array, _LANES), generate


@intrinsic
def load_bounded(typing_context: Any, array: Any, index: Any) -> Any:
    """Return the vector at ``index``, continuing into later rows; 0 past the end of ``array``."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, item_count = _locate(context, builder, signature, arguments)
        result = cgutils.alloca_once(builder, _VECTOR)
        with _branch_on_bounds(builder, item_count) as (inside, at_end):
            with inside:
                builder.store(builder.load(address, align=8), result)
            with at_end:
                name = f"masked.load.v{LANE_COUNT}f64.p0"
                operands = address, _ALIGNMENT, _build_mask(builder, item_count), _VECTOR(None)
                builder.store(_call_llvm_intrinsic(builder, name, _VECTOR, *operands), result)
        return builder.load(result)

    return _build_signature(_LANES, array), generate


@intrinsic
def store_bounded(typing_context: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store ``vector`` at ``index``, continuing into later rows up to the end of ``array``."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, item_count = _locate(context, builder, signature, arguments)
        with _branch_on_bounds(builder, item_count) as (inside, at_end):
            with inside:
                builder.store(arguments[2], address, align=8)
            with at_end:
                name = f"masked.store.v{LANE_COUNT}f64.p0"
                mask = _build_mask(builder, item_count)
                _call_llvm_intrinsic(
                    builder, name, ir.VoidType(), arguments[2], address, _ALIGNMENT, mask
                )

    return _build_signature(types.void, array, _LANES), generate
