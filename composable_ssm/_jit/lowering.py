"""Compact LLVM IR for the operations that kernels consist of: indexing, loops and arithmetic.

numba's generic lowering copies an array's descriptor to the stack for every access, which gives
about ten times as many instructions to generate, print, parse and optimize. The semantics here are
the same, including negative indices. Every other operation falls through to numba. Kernels are
compiled without reference counting, so a value needs no cleanup.
"""

import operator
from collections import Counter
from typing import Any

from llvmlite import ir as llvm_ir
from numba.core import cgutils, ir, types
from numba.core.lowering import Lower

_ZERO = cgutils.intp_t(0)
_ONE = cgutils.intp_t(1)


def _get_index_types(index_type: Any) -> tuple[Any, ...]:
    is_tuple = isinstance(index_type, types.BaseTuple)
    return tuple(index_type) if is_tuple else (index_type,)


def _is_basic_indexing(array_type: Any, index_type: Any) -> bool:
    """Return whether an array is indexed by only integers and slices without a step."""
    return isinstance(array_type, types.Array) and all(
        entry == types.slice2_type or isinstance(entry, types.Integer)
        for entry in map(types.unliteral, _get_index_types(index_type))
    )


class CompactLower(Lower):
    """numba's lowering, with direct code for basic indexing, ``len`` and ``range``."""

    def _find_singly_assigned_variable(self) -> None:
        """Also keep in registers, not stack slots, the variables that span several blocks."""
        dominators = self.func_ir.variable_lifetime.cfg.dominators()
        assignments = [
            (statement.target.name, label)
            for label, block in self.blocks.items()
            for statement in block.find_insts(ir.Assign)
        ]
        counts = Counter(name for name, _ in assignments)
        labels = {name: label for name, label in assignments if counts[name] == 1}
        for label, names in self.func_ir.variable_lifetime.usedefs.usemap.items():
            for name in names & labels.keys():
                # Blocks are lowered in the order of their labels.
                if labels[name] >= label or labels[name] not in dominators[label]:
                    del labels[name]
        self._singly_assigned_vars = set(labels)
        self._blk_local_varmap: dict[str, Any] = {}

    def lower_block(self, block: Any) -> None:
        for statement in block.body:
            if not isinstance(statement, ir.Del):
                self.loc = statement.loc
                self.lower_inst(statement)

    def _get_field(self, value: Any, value_type: Any, name: str, *indices: int) -> Any:
        position = self.context.data_model_manager[value_type].get_field_position(name)
        return self.builder.extract_value(value, [position, *indices])

    def _build_struct(self, struct_type: Any, **fields: Any) -> Any:
        model = self.context.data_model_manager[struct_type]
        struct = llvm_ir.Constant(model.get_value_type(), None)
        for name, value in fields.items():
            struct = self.builder.insert_value(struct, value, model.get_field_position(name))
        return struct

    def _wrap_index(self, index: Any, size: Any) -> Any:
        is_negative = self.builder.icmp_signed("<", index, _ZERO)
        return self.builder.select(is_negative, self.builder.add(index, size), index)

    def _clip_index(self, index: Any, lower: Any, upper: Any) -> Any:
        builder = self.builder
        index = builder.select(builder.icmp_signed("<", index, lower), lower, index)
        return builder.select(builder.icmp_signed(">", index, upper), upper, index)

    def _locate(self, array_variable: Any, index_variable: Any) -> tuple[Any, dict[int, Any]]:
        """Return the address of the first selected item, and the size of each remaining axis."""
        builder = self.builder
        array = self.loadvar(array_variable.name)
        array_type = self.typeof(array_variable.name)
        index = self.loadvar(index_variable.name)
        index_type = self.typeof(index_variable.name)
        entry_types = _get_index_types(index_type)
        is_contiguous = array_type.layout == "C"
        offset = None
        sizes = {}
        for axis in range(array_type.ndim):
            size = self._get_field(array, array_type, "shape", axis)
            start = _ZERO
            if axis >= len(entry_types):
                sizes[axis] = size
            else:
                entry_type = entry_types[axis]
                is_tuple = isinstance(index_type, types.BaseTuple)
                entry = builder.extract_value(index, axis) if is_tuple else index
                if isinstance(entry_type, types.SliceType):
                    start = self._wrap_index(self._get_field(entry, entry_type, "start"), size)
                    stop = self._wrap_index(self._get_field(entry, entry_type, "stop"), size)
                    start = self._clip_index(start, _ZERO, size)
                    sizes[axis] = builder.sub(self._clip_index(stop, start, size), start)
                else:
                    start = self.context.cast(builder, entry, entry_type, types.intp)
                    start = self._wrap_index(start, size) if entry_type.signed else start
            if not is_contiguous:
                start = builder.mul(start, self._get_field(array, array_type, "strides", axis))
            elif offset is not None:
                offset = builder.mul(offset, size, flags=["nsw"])
            offset = start if offset is None else builder.add(offset, start, flags=["nsw"])
        data = self._get_field(array, array_type, "data")
        if is_contiguous:
            return builder.gep(data, [offset], inbounds=True), sizes
        address = builder.gep(builder.bitcast(data, cgutils.voidptr_t), [offset], inbounds=True)
        return builder.bitcast(address, data.type), sizes

    def lower_getitem(self, resty: Any, expr: Any, value: Any, index: Any, signature: Any) -> Any:
        array_type = self.typeof(value.name)
        if not _is_basic_indexing(array_type, self.typeof(index.name)):
            return super().lower_getitem(resty, expr, value, index, signature)
        builder = self.builder
        address, sizes = self._locate(value, index)
        if sizes:
            array = self.loadvar(value.name)
            item_count = _ONE
            for size in sizes.values():
                item_count = builder.mul(item_count, size)
            strides = [self._get_field(array, array_type, "strides", axis) for axis in sizes]
            result = self._build_struct(
                signature.return_type,
                nitems=item_count,
                itemsize=self._get_field(array, array_type, "itemsize"),
                data=address,
                shape=cgutils.pack_array(builder, list(sizes.values())),
                strides=cgutils.pack_array(builder, strides),
            )
        else:
            result = self.context.unpack_value(builder, array_type.dtype, address)
        return self.context.cast(builder, result, signature.return_type, resty)

    def lower_setitem(
        self, target_var: Any, index_var: Any, value_var: Any, signature: Any
    ) -> None:
        array_type = self.typeof(target_var.name)
        index_type = self.typeof(index_var.name)
        entry_types = _get_index_types(index_type)
        if (
            _is_basic_indexing(array_type, index_type)
            and sum(isinstance(entry, types.Integer) for entry in entry_types) == array_type.ndim
        ):
            value = self._cast_var(value_var, array_type.dtype)
            address, _ = self._locate(target_var, index_var)
            self.context.pack_value(self.builder, array_type.dtype, value, address)
        else:
            super().lower_setitem(target_var, index_var, value_var, signature)

    def lower_binop(self, resty: Any, expr: Any, op: Any) -> Any:
        """Skip the searches for an implementation with literal operands, except for powers."""
        signature = self.fndesc.calltypes[expr]
        if op in (operator.pow, operator.ipow) or not all(
            isinstance(operand, types.Number) for operand in signature.args
        ):
            return super().lower_binop(resty, expr, op)
        operands = list(map(self._cast_var, (expr.lhs, expr.rhs), signature.args, strict=True))
        result = self.context.get_function(op, signature)(self.builder, operands)
        return self.context.cast(self.builder, result, signature.return_type, resty)

    def lower_call(self, resty: Any, expr: Any) -> Any:
        function = getattr(self.typeof(expr.func.name), "typing_key", None)
        if function is len and isinstance(
            array_type := self.typeof(expr.args[0].name), types.Array
        ):
            return self._get_field(self.loadvar(expr.args[0].name), array_type, "shape", 0)
        if function is range and resty == types.range_state64_type:
            bounds = [self._cast_var(argument, types.int64) for argument in expr.args]
            start, stop, step = [_ZERO, *bounds, _ONE] if len(bounds) == 1 else [*bounds, _ONE][:3]
            return self._build_struct(resty, start=start, stop=stop, step=step)
        return super().lower_call(resty, expr)

    def _lower_range_step(self, resty: Any, iterator: Any, iterator_type: Any) -> Any:
        """Return the pair (next value, whether it is in the range), and advance the counter."""
        builder = self.builder
        counter = self._get_field(iterator, iterator_type, "iter")
        stop = self._get_field(iterator, iterator_type, "stop")
        step = self._get_field(iterator, iterator_type, "step")
        value = builder.load(counter)
        builder.store(builder.add(value, step, flags=["nsw"]), counter)
        is_valid = builder.select(
            builder.icmp_signed(">", step, _ZERO),
            builder.icmp_signed("<", value, stop),
            builder.icmp_signed(">", value, stop),
        )
        return self._build_struct(resty, first=value, second=is_valid)

    def lower_expr(self, resty: Any, expr: Any) -> Any:
        if expr.op not in ("getattr", "getiter", "iternext", "pair_first", "pair_second"):
            return super().lower_expr(resty, expr)
        value = self.loadvar(expr.value.name)
        value_type = self.typeof(expr.value.name)
        if expr.op.startswith("pair_"):
            return self._get_field(value, value_type, expr.op.removeprefix("pair_"))
        if expr.op == "getattr" and isinstance(value_type, types.Array) and expr.attr == "shape":
            return self._get_field(value, value_type, "shape")
        if expr.op == "getiter" and value_type == types.range_state64_type:
            start = self._get_field(value, value_type, "start")
            return self._build_struct(
                resty,
                iter=cgutils.alloca_once_value(self.builder, start),
                stop=self._get_field(value, value_type, "stop"),
                step=self._get_field(value, value_type, "step"),
            )
        if expr.op == "iternext" and value_type == types.range_iter64_type:
            return self._lower_range_step(resty, value, value_type)
        return super().lower_expr(resty, expr)
