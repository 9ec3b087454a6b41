"""Writes a saved kernel as C that needs only the CUDA driver. It chooses among the variants as `LaunchPlan` does."""

from collections.abc import Iterator, Sequence
from importlib import resources
from string import Template

from tilec import launch_plan
from tilec.backend.compiler import CompiledKernel
from tilec.launch_plan import Formula, LaunchPlan, TensorMapPlan
from tilec.runtime import grid
from tilec.runtime.launch import gpu, tensor_maps
from tilec.runtime.saved import SavedKernel, explain
from tilec.signature import Pointer, Scalar

BANNER = "/* Written by `tilec compile`. */"
_INFIX = {"add": "+", "sub": "-", "mul": "*", "and": "&"}
_CALLS = {
    "div": "quotient({}, {}, &refused)",
    "min": "least({}, {})",
    "max": "most({}, {})",
    "signed": "wrapped({}, {})",
}
_BYTES_PER_LINE = 32


def header(kernel: SavedKernel, prefix: str) -> str:
    declared = [f",\n    {_c_type(kind)} /* {name}: {explain(kind)} */" for name, kind in kernel.parameters.items()]
    constants = ", ".join(f"{name}={value!r}" for name, value in kernel.constants.items())
    return _filled(
        "launcher.h.in",
        prefix=prefix,
        summary=f"{kernel.__name__}({constants}), for {kernel.variants[0].options.target}".replace("*/", "* /"),
        count=len(kernel.variants),
        parameters="".join(declared),
    )


def source(kernel: SavedKernel, prefix: str) -> str:
    kinds = {f"p{index}": kind for index, kind in enumerate(kernel.parameters.values())}
    passed = {name: kind for name, kind in kinds.items() if not (isinstance(kind, Scalar) and kind.is_one)}
    variants = list(enumerate(kernel.variants))
    wrong = [f"{name} % {kind.divisibility}" for name, kind in passed.items() if kind.divisibility > 1]
    wrong += [f"{name} != 1" for name in kinds if name not in passed]
    arguments = "".join(f", {name}" for name in passed)
    return _filled(
        "launcher.c.in",
        prefix=prefix,
        images="\n".join(line for index, variant in variants for line in _images(index, variant)),
        table="\n".join(_table_row(index, variant.plan) for index, variant in variants),
        variants="\n".join(_try_function(prefix, index, variant, passed) for index, variant in variants),
        parameters=_declared(kinds),
        wrong="".join(f" || {test}" for test in wrong),
        attempts="\n".join(
            f"    if (status == REFUSED) status = try_{index}(kernel, stream, grid{arguments});"
            for index, _ in variants
        ),
        **{name: getattr(launch_plan, name) for name in ("MAX_MAP_EXTENT", "MAX_MAP_STRIDE", "MAX_TILE_SPAN")},
        **{name: getattr(gpu, name) for name in ("SHARED_WITHOUT_OPT_IN", "PORTABLE_CLUSTER")},
        **{name: getattr(grid, name) for name in ("MAX_X", "MAX_Y_AND_Z")},
    )


def _filled(template: str, **values: object) -> str:
    text = resources.files("tilec.cli").joinpath(template).read_text()
    return f"{BANNER}\n{Template(text).substitute(values)}"


def _c_type(kind: Pointer | Scalar) -> str:
    """A float that C lacks is passed as its bits."""
    if isinstance(kind, Pointer):
        return "CUdeviceptr"
    integer = f"{'' if kind.dtype.is_int_signed() else 'u'}int{8 * kind.dtype.itemsize}_t"
    return {"fp32": "float", "fp64": "double", "int1": "bool"}.get(kind.dtype.name, integer)


def _images(index: int, variant: CompiledKernel) -> Iterator[str]:
    for stage, content in (("cubin", variant.asm["cubin"]), ("ptx", variant.asm["ptx"].encode() + b"\0")):
        yield f"static const unsigned char {stage}_{index}[] __attribute__((aligned(16))) = {{"
        for start in range(0, len(content), _BYTES_PER_LINE):
            yield "".join(f"{byte}," for byte in content[start : start + _BYTES_PER_LINE])
        yield "};"


def _table_row(index: int, plan: LaunchPlan) -> str:
    numbers = f"{plan.threads}, {plan.shared_bytes}, {plan.cluster}, {plan.blocks_per_program}, {int(plan.persistent)}"
    return f'    {{cubin_{index}, ptx_{index}, "{plan.name}", {numbers}, {plan.programs_per_block}}},'


def _declared(kinds: dict[str, Pointer | Scalar]) -> str:
    return "".join(f", {_c_type(kind)} {name}" for name, kind in kinds.items())


def _try_function(prefix: str, index: int, variant: CompiledKernel, passed: dict[str, Pointer | Scalar]) -> str:
    """C for a function that launches the variant, or returns REFUSED if that cannot serve the arguments."""
    parameters = f"const {prefix}_kernel *kernel, CUstream stream, const wide *grid{_declared(passed)}"
    body = "".join(f"    {line}\n" for line in _attempt(index, variant, passed))
    return f"static CUresult try_{index}({parameters}) {{\n{body}}}\n"


def _attempt(index: int, variant: CompiledKernel, passed: dict[str, Pointer | Scalar]) -> Iterator[str]:
    plan, names = variant.plan, list(passed)
    pointers = [name for name, kind in passed.items() if isinstance(kind, Pointer)]
    yield "bool refused = false;"
    if not variant.options.aliased:
        used = [name for name in pointers if names.index(name) not in variant.products.unused]
        pairs = {tuple(sorted((names[written], other))) for written in variant.written for other in used}
        yield from (f"refused |= {a} == {b};" for a, b in sorted(pairs) if a != b and {a, b} <= {*pointers})
    if plan.persistent:
        yield "const wide programs = grid[0] * grid[1] * grid[2];"
        yield f"refused |= programs >= {launch_plan.MAX_PERSISTENT_PROGRAMS} || programs % {plan.cluster};"
        yield from (f"refused |= grid[{axis}] > 1;" for axis in range(plan.grid_rank, 3))
    yield from _assumptions(plan, names)
    for number, tensor_map in enumerate(plan.tensor_maps):
        yield from _tensor_map(number, tensor_map, names)
    yield "if (refused) return REFUSED;"
    added = [f"map_{number}" for number in range(len(plan.tensor_maps))]
    if plan.persistent:
        yield "int32_t extents[] = {(int32_t)grid[0], (int32_t)grid[1], (int32_t)grid[2]};"
        added += [f"extents[{axis}]" for axis in range(3)]
    yield f"void *parameters[] = {{{''.join(f'&{name}, ' for name in [*names, *added])}NULL}};"
    yield f"return enqueue(kernel, {index}, stream, grid, parameters);"


def _assumptions(plan: LaunchPlan, names: Sequence[str]) -> Iterator[str]:
    axes = sorted(launch_plan.leaves(plan.not_negative, "program"))
    if axes:
        yield f"refused |= {' * '.join(f'grid[{axis}]' for axis in axes)} > {launch_plan.MOST_CHECKED_PROGRAMS};"
    yield from (f"for (wide id{axis} = 0; id{axis} < grid[{axis}] && !refused; id{axis}++)" for axis in axes)
    if plan.not_negative:
        negative = " || ".join(f"{_expression(formula, names)} < 0" for formula in plan.not_negative)
        yield f"{'    ' * bool(axes)}if ({negative}) refused = true;"


def _tensor_map(number: int, plan: TensorMapPlan, names: Sequence[str]) -> Iterator[str]:
    def listed(formulas: Sequence[Formula]) -> str:
        return f"{{{', '.join(_expression(formula, names) for formula in formulas) or 0}}}"

    element, swizzle = tensor_maps.ELEMENT_TYPES[plan.summed or plan.element_bytes], tensor_maps.SWIZZLES[plan.swizzle]
    yield f"const struct layout layout_{number} = {{"
    yield f"    {_expression(plan.address, names)}, {listed(plan.extents)},"
    yield f"    {listed(plan.strides)},"
    yield f"    {{{', '.join(map(str, plan.box))}}}, {len(plan.extents)}, {element}, {swizzle}}};"
    yield f"CUtensorMap map_{number} __attribute__((aligned(128)));"
    yield f"TRY(refused ? REFUSED : encode(&map_{number}, &layout_{number}));"


def _expression(formula: Formula, names: Sequence[str]) -> str:
    if isinstance(formula, int):
        high, low = divmod(formula, 2**32)
        return f"(wide){formula}" if abs(formula) < 2**63 else f"({_expression(high, names)} * {2**32} + {low})"
    if formula[0] == "argument":
        return f"(wide){names[formula[1]]}"
    if formula[0] in ("program", "programs"):
        return f"id{formula[1]}" if formula[0] == "program" else f"grid[{formula[1]}]"
    left, right = (_expression(operand, names) for operand in formula[1:])
    return f"({left} {_INFIX[formula[0]]} {right})" if formula[0] in _INFIX else _CALLS[formula[0]].format(left, right)
