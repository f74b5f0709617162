"""A float32 matrix product for Numba kernels, generated as LLVM vector instructions.

It replaces BLAS for two reasons. BLAS repacks the filters on every call, which costs about as much
as applying them to a few dozen tiles. And each element here is one chain of multiply-adds in index
order, so an image's features do not depend on which other rows share its product.

A matrix is an `(address, row_stride)` pair in bytes, with contiguous rows. Bounds are unchecked.
"""

from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

FLOAT_BYTES = 4
_FEATURE_OVERRIDE = vars(config)["CPU_FEATURES"]  # from NUMBA_CPU_FEATURES
_CPU_FEATURES = get_host_cpu_features() if _FEATURE_OVERRIDE is None else _FEATURE_OVERRIDE
# Two vector registers across and six rows down leave four of AVX2's sixteen for the operands.
PANEL_WIDTH = 32 if "+avx512f" in _CPU_FEATURES else 16
BLOCK_HEIGHT = 6
_SHORT_BLOCK_HEIGHT = 4

_INDEX = ir.IntType(64)
_INT32 = ir.IntType(32)
_FLOAT = ir.FloatType()
_VECTOR = ir.VectorType(_FLOAT, PANEL_WIDTH)
_ZEROS = ir.Constant(_VECTOR, None)
_PARAMETERS = (
    "left", "left_stride", "right", "right_stride", "product", "product_stride",
    "row_count", "inner_count", "column_count", "bias", "prefetch_step",
)  # fmt: skip


class _ProductEmitter:
    """Emits the body of the LLVM function behind `multiply_matrices`."""

    def __init__(self, function: ir.Function) -> None:
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.arguments = dict(zip(_PARAMETERS, function.args, strict=True))

    def emit_function(self) -> None:
        builder = self.builder
        row_count = self.arguments["row_count"]
        # Full blocks run while more than eight rows, or exactly five or six, remain.
        # Short blocks then cover the rest, so that eight rows are 4 + 4 and ten are 6 + 4.
        full_count = builder.sdiv(builder.add(row_count, _INDEX(1)), _INDEX(BLOCK_HEIGHT))
        remainder = builder.sub(row_count, builder.mul(full_count, _INDEX(BLOCK_HEIGHT)))
        is_eight = builder.and_(
            builder.icmp_unsigned("<", builder.sub(remainder, _INDEX(1)), _INDEX(2)),
            builder.icmp_signed(">", full_count, _INDEX(0)),
        )
        full_count = builder.sub(full_count, builder.zext(is_eight, _INDEX))
        boundary = builder.mul(full_count, _INDEX(BLOCK_HEIGHT))
        for start, stop, height in (
            (_INDEX(0), boundary, BLOCK_HEIGHT),
            (boundary, row_count, _SHORT_BLOCK_HEIGHT),
        ):
            with cgutils.for_range_slice(builder, start, stop, _INDEX(height)) as (first_row, _):
                self._emit_block_row(first_row, height)
        builder.ret_void()

    def _clamp(self, index: Any, count_name: str, width: int) -> Any:
        """Limit `index` so that `width` items fit: a partial block recomputes earlier items."""
        limit = self.builder.sub(self.arguments[count_name], _INDEX(width))
        return self.builder.select(self.builder.icmp_signed("<", index, limit), index, limit)

    def _get_pointer(self, matrix: str, row: Any, column: Any) -> Any:
        builder = self.builder
        offset = builder.mul(column, _INDEX(FLOAT_BYTES))
        if row is not None:
            offset = builder.add(offset, builder.mul(row, self.arguments[f"{matrix}_stride"]))
        base = builder.inttoptr(self.arguments[matrix], cgutils.voidptr_t)
        return builder.gep(base, [offset])

    def _load(self, pointer: Any, value_type: Any) -> Any:
        typed_pointer = self.builder.bitcast(pointer, value_type.as_pointer())
        return self.builder.load(typed_pointer, align=FLOAT_BYTES)

    def _emit_block_row(self, first_row: Any, height: int) -> None:
        builder = self.builder
        rows = [
            self._clamp(builder.add(first_row, _INDEX(offset)), "row_count", 1)
            for offset in range(height)
        ]
        column_range = (_INDEX(0), self.arguments["column_count"], _INDEX(PANEL_WIDTH))
        with cgutils.for_range_slice(builder, *column_range) as (first_column, _):
            column = self._clamp(first_column, "column_count", PANEL_WIDTH)
            sums = self._emit_inner_loop(rows, column, first_row)
            totals = [cgutils.alloca_once_value(builder, total) for total in sums]
            with builder.if_then(cgutils.is_not_null(builder, self.arguments["bias"])):
                bias = self._load(self._get_pointer("bias", None, column), _VECTOR)
                for total in totals:
                    value = builder.fadd(builder.load(total), bias)
                    is_positive = builder.fcmp_ordered(">", value, _ZEROS)
                    builder.store(builder.select(is_positive, value, _ZEROS), total)
            for row, total in zip(rows, totals, strict=True):
                pointer = self._get_pointer("product", row, column)
                pointer = builder.bitcast(pointer, _VECTOR.as_pointer())
                builder.store(builder.load(total), pointer, align=FLOAT_BYTES)

    def _emit_inner_loop(self, rows: list[Any], column: Any, first_row: Any) -> list[Any]:
        """Emit the multiply-adds of one block, and return a vector of sums for each of `rows`."""
        builder = self.builder
        inner_count = self.arguments["inner_count"]
        prefetch_step = self.arguments["prefetch_step"]
        # An index that counts up to 0 from the ends of the rows saves a register for the bound.
        row_ends = [self._get_pointer("left", row, inner_count) for row in rows]
        # Each block prefetches into L2 its own part of the memory that follows the right matrix.
        block_index = builder.udiv(first_row, _INDEX(BLOCK_HEIGHT))
        prefetch_offset = builder.mul(builder.mul(block_index, inner_count), prefetch_step)
        right_end = self._get_pointer("right", inner_count, _INDEX(0))
        initial_values = [
            builder.mul(inner_count, _INDEX(-FLOAT_BYTES)),
            self._get_pointer("right", None, column),
            builder.gep(right_end, [prefetch_offset]),
            *[_ZEROS for _ in rows],
        ]
        entry = builder.block
        body = builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        variables = [builder.phi(value.type) for value in initial_values]
        offset, right_pointer, prefetch_pointer, *sums = variables
        read, locality, data_cache = _INT32(0), _INT32(2), _INT32(1)
        self._call("llvm.prefetch.p0", ir.VoidType(), prefetch_pointer, read, locality, data_cache)
        right = self._load(right_pointer, _VECTOR)
        next_sums = []
        for row_end, total in zip(row_ends, sums, strict=True):
            left = self._broadcast(self._load(builder.gep(row_end, [offset]), _FLOAT))
            name = f"llvm.fmuladd.v{PANEL_WIDTH}f32"
            next_sums.append(self._call(name, _VECTOR, left, right, total))
        next_values = [
            builder.add(offset, _INDEX(FLOAT_BYTES)),
            builder.gep(right_pointer, [self.arguments["right_stride"]]),
            builder.gep(prefetch_pointer, [prefetch_step]),
            *next_sums,
        ]
        for variable, initial, following in zip(
            variables, initial_values, next_values, strict=True
        ):
            variable.add_incoming(initial, entry)
            variable.add_incoming(following, body)
        end = builder.append_basic_block()
        branch = builder.cbranch(cgutils.is_not_null(builder, next_values[0]), body, end)
        self._disable_unrolling(branch)
        builder.position_at_end(end)
        return next_sums

    def _disable_unrolling(self, branch: Any) -> None:
        """Unrolling a loop with runtime strides spills its pointers to the stack."""
        module = self.builder.module
        option = module.add_metadata(["llvm.loop.unroll.disable"])
        loop = ir.MDValue(module, [], name=str(len(module.metadata)))
        loop.operands = (loop, option)  # LLVM identifies a loop by a self-referential node.
        branch.set_metadata("llvm.loop", loop)

    def _broadcast(self, scalar: Any) -> Any:
        vector = self.builder.insert_element(_ZEROS, scalar, _INT32(0))
        indices = ir.Constant(ir.VectorType(_INT32, PANEL_WIDTH), None)
        return self.builder.shuffle_vector(vector, vector, indices)

    def _call(self, name: str, return_type: Any, *arguments: Any) -> Any:
        function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, function_type, name)
        return self.builder.call(function, arguments)


def _define_multiplication(
    typing_context: Any, left: Any, right: Any, product: Any, shape: Any, epilogue: Any
) -> Any:
    """Define `multiply_matrices`, which a kernel calls without `typing_context`.

    It writes `left @ right` to `product`, which must overlap neither.

    Args:
        left: A matrix of `row_count` x `inner_count` values.
        right: A matrix of `inner_count` x `column_count` values.
        product: A matrix of `row_count` x `column_count` values.
        shape: `(row_count, inner_count, column_count)`, at least 1, 1 and `PANEL_WIDTH`.
        epilogue: `(bias, prefetch_step)`. Unless the address `bias` is 0, that row is added and
            ReLU applied. Each inner step prefetches `prefetch_step` more bytes beyond `right`.
    """

    def generate_call(context: Any, builder: Any, signature: Any, tuples: Any) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [_INDEX] * len(_PARAMETERS))
        function = cgutils.get_or_insert_function(builder.module, function_type, "multiply")
        if function.is_declaration:
            function.linkage = "internal"
            function.attributes.add("noinline")
            _ProductEmitter(function).emit_function()
        values = [value for fields in tuples for value in cgutils.unpack_tuple(builder, fields)]
        builder.call(function, values)

    pair = types.UniTuple(types.int64, 2)
    return types.void(pair, pair, pair, types.UniTuple(types.int64, 3), pair), generate_call


multiply_matrices: Any = intrinsic(_define_multiplication)
