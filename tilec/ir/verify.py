"""Checks that a module is a program that the passes and the emulators can take."""

from mlir import ir

from tilec.errors import CompilationError, LayoutError
from tilec.ir import types
from tilec.ir.context import per_context
from tilec.ir.declare import (
    CLASSES,
    DECLARATIONS,
    MAX_MIXED,
    AttributeField,
    Effect,
    Invalid,
    Op,
    attribute,
    from_attribute,
    require,
    typed,
)
from tilec.ir.hardware import WINDOW
from tilec.ir.locations import source_location
from tilec.ir.module import FORMAT_VERSION, REMARKS, VERSION, kernel_of, options_of, parameters_of, recorded
from tilec.ir.parse import located_error, parse_module
from tilec.ir.traverse import applies, blocks_of, constant_of, effect_of, ops_in, walk
from tilec.ir.upstream import Constant, For, Function, Loop, Return, Select

__all__ = ["UPSTREAM_OPS", "is_lowered", "parse_module", "verify"]

UPSTREAM_OPS = frozenset(CLASSES.keys() - DECLARATIONS.keys() - {Function.name})
_SEGMENT_SIZES = ("operandSegmentSizes", "resultSegmentSizes")
_ATTRIBUTE_KINDS = {
    int: "an integer",
    bool: "true or false",
    str: "a string",
    tuple: "an array<i64>",
    ir.FlatSymbolRefAttr: "a symbol",
}


def is_lowered(module: ir.Module) -> bool:
    return any(op.name == "llvm.func" for op in ops_in(module.body))


def verify(module: ir.Module) -> None:
    """Raises a located `CompilationError` at the first fault. A lowered module gets MLIR's verifier only."""
    try:
        module.operation.verify()
    except ir.MLIRError as error:
        raise _overlong_list(module) or located_error(error) from None
    if is_lowered(module):
        return
    op = typed(module.operation)
    try:
        _check_header(module)
        kernel = kernel_of(module)
        for function in ops_in(module.body):
            op = function
            _check_function(function, function == kernel)
            is_combiner = function != kernel
            for op in walk(function):
                _check_op(op)
                if is_combiner:
                    _check_in_combiner(op)
    except (Invalid, LayoutError) as error:
        raise CompilationError(f"'{op.name}': {error}", source_location(op)) from None


def _overlong_list(module: ir.Module) -> CompilationError | None:
    """MLIR would report this as a mismatch of segment sizes."""
    for op in walk(module.operation, *DECLARATIONS):
        for what, fields in (("operands", op.operand_fields), ("results", op.result_fields)):
            values = getattr(op, what)
            if fields and fields[-1].is_list and len(values) > (limit := len(fields) - 1 + MAX_MIXED):
                message = f"'{op.name}': it has {len(values)} {what}, and may have up to {limit}"
                return CompilationError(message, source_location(op))
    return None


def _check_header(module: ir.Module) -> None:
    version = attribute(module.operation, VERSION, FORMAT_VERSION)
    require(type(version) is int, "tile.version must be an integer")
    require(version <= FORMAT_VERSION, f"this IR has version {version}, and tilec reads up to {FORMAT_VERSION}")
    if (options := attribute(module.operation, "tile.options")) is not None:
        require(isinstance(options, ir.DictAttr), "tile.options must be a dictionary")
    _check_remarks(module)
    try:
        options_of(module)
    except CompilationError as error:
        raise Invalid(error.message) from None


def _check_remarks(module: ir.Module) -> None:
    try:
        kinds = {tuple(map(type, entry)) for entry in recorded(module, REMARKS)}
    except (ValueError, TypeError, AttributeError, RecursionError):
        kinds = {()}
    require(kinds <= {(str, int, int, str)}, "tile.remarks must list arrays of [file, line, column, message]")


def _check_function(function: Op, is_kernel: bool) -> None:
    if not isinstance(function, Function):
        raise Invalid("a module holds only functions")
    blocks = blocks_of(function)
    require(len(blocks) == 1, "a function must have a body of one block")
    for argument in blocks[0].arguments:
        _check_type(argument.type)
        require(_is_scalar(argument.type), f"parameters must be scalars, not {argument.type}")
    if is_kernel:
        require(not attribute(function, "function_type").value.results, "a kernel returns nothing")
        for name, _, divisibility in parameters_of(function):
            require(isinstance(name, str), "tile.name must be a string")
            is_power = type(divisibility) is int and divisibility > 0 and divisibility.bit_count() == 1
            require(is_power, f"the tile.divisibility of {name} must be a power of two")


def _is_scalar(type_: ir.Type) -> bool:
    return types.element_of(type_) == type_ and types.element_name(type_) in types.ELEMENT_BITS


@per_context
def _check_type(type_: ir.Type) -> None:
    if str(type_) == "!tile.ring_handle":
        return
    element = types.element_of(type_)
    while types.is_pointer(element) and _is_scalar(element):
        try:
            element = types.pointee_of(element)
        except ir.MLIRError:
            raise Invalid(f"{element} must point to a type") from None
    require(_is_scalar(element), f"the type {element} is not supported")
    if _is_scalar(type_):
        return
    shape = types.shape_of(type_)
    require(shape and min(shape) > 0, f"{type_} must have one or more static, positive extents")
    require(types.size_of(type_) <= types.MAX_TILE_ELEMENTS, f"{type_} has over {types.MAX_TILE_ELEMENTS} elements")
    if types.is_buffer(type_):
        is_shared = str(type_.memory_space).startswith("#tile.shared<") and str(type_.memory_space).count(": i32") == 2
        require(is_shared and len(shape) == 2, f"{type_} must have rank 2 and be in #tile.shared<axis, bytes>")
        types.shared_layout_of(type_)
    elif type_.encoding is not None:
        require(str(type_.encoding).startswith('#tile.registers<"'), f"the encoding of {type_} is not #tile.registers")
        types.layout_of(type_)


def _check_op(op: Op) -> None:
    require(op.name in DECLARATIONS or op.name in UPSTREAM_OPS, "tilec does not support this op")
    for result in op.results:
        _check_type(result.type)
        if op.name not in DECLARATIONS and (types.is_buffer(result) or str(result.type) == "!tile.ring_handle"):
            raise Invalid("a ring or a buffer cannot leave the loop or branch that made it")
    if op.name in DECLARATIONS:
        _check_declared(op)
    elif isinstance(op, Constant):
        literal = op.attributes["value"]
        is_splat = isinstance(literal, ir.DenseElementsAttr) and literal.is_splat
        require(is_splat or _is_scalar(op.result.type), "a constant tile must hold one value everywhere")
    elif isinstance(op, For):
        step = constant_of(op.step)
        require(step is None or step > 0, f"the step must be positive, not {step}")
        require("unsignedCmp" not in op.attributes, "the bounds must be signed")
    elif isinstance(op, Select):
        require(types.shape_of(op.condition) == types.shape_of(op.result), "the condition must have the result's shape")
    elif applies(op, "truncf"):
        require(not attribute(op, "roundingmode"), "the only rounding is to nearest even")


def _check_declared(op: Op) -> None:
    require(not len(op.regions), "it takes no regions")
    for entry in map(op.attributes.__getitem__, range(len(op.attributes))):
        if field := op.attribute_fields.get(entry.name):
            _check_attribute(entry.name, entry.attr, field)
        else:
            require("." in entry.name or entry.name in _SEGMENT_SIZES, f"it has no attribute '{entry.name}'")
    op.check()
    if WINDOW in op.attributes:
        window, shape = attribute(op, WINDOW), types.shape_of(op.operands[0]) if len(op.operands) else ()
        has_rank = isinstance(window, tuple) and len(window) == len(shape)
        divides = has_rank and all(part > 0 and whole % part == 0 for part, whole in zip(window, shape))
        require(divides, f"{WINDOW} must be a shape that divides the source's")


def _check_attribute(name: str, stored: ir.Attribute, declared: AttributeField) -> None:
    value = from_attribute(stored)
    is_symbol = isinstance(stored, ir.FlatSymbolRefAttr)
    kind = ir.FlatSymbolRefAttr if is_symbol else type(value)
    require(kind is declared.kind, f"'{name}' must be {_ATTRIBUTE_KINDS[declared.kind]}, not {stored}")
    if declared.choices and value not in declared.choices:
        raise Invalid(f"'{name}' must be one of {', '.join(map(repr, declared.choices))}, not {value!r}")


def _check_in_combiner(op: Op) -> None:
    require(not isinstance(op, Loop), "a combiner cannot hold a loop")
    require(effect_of(op) is Effect.NONE or isinstance(op, Return), "a combiner must be pure")
    require(all(_is_scalar(result.type) for result in op.results), "a combiner works on scalars only")
