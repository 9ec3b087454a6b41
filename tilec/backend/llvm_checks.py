"""Refuses, with an exception, what LLVM would answer by ending the process."""

import re
from collections import defaultdict
from collections.abc import Iterable

from mlir import ir

from tilec.errors import CompilationError, InternalError
from tilec.ir.locations import source_location
from tilec.ir.traverse import producer
from tilec.targets import Target

# NVPTX has no library to call, so an intrinsic that it cannot select is fatal. `exp`, `log` and `sin` are such.
_SELECTABLE = re.compile(
    r"llvm\.(nvvm|masked\.(load|store)|vector\.reduce|lifetime|assume|expect|trap|debugtrap|memset|memcpy"
    r"|[su](min|max)|abs|ctpop|ctlz|cttz|bswap|bitreverse|fsh[lr]|[su](add|sub)\.sat|[su](add|sub|mul)\.with"
    r"|fabs|copysign|sqrt|fma|fmuladd|(min|max)(num|imum|imumnum)|floor|ceil|trunc|rint|nearbyint|round|roundeven"
    r"|fpto[su]i\.sat|is\.fpclass|canonicalize)\b"
)
_INTRINSICS_BEHIND = {
    "has_wgmma": r"wgmma",
    "has_warp_roles": r"setmaxnreg",
    "has_tma": r"cp\.async\.bulk|tensormap|elect|fence\.proxy\.async",
    "has_clusters": r"cluster|mapa|mbarrier_init|\.scope\.",
    "has_stmatrix": r"stmatrix",
    "has_dependent_launch": r"griddepcontrol",
    "has_fp8_conversions": r"e4m3|e5m2",
}
_NEEDS_A_LATER_GPU = r"tcgen05|clusterlaunchcontrol|e2m[13]|e3m2|ue8m0"
_SCOPES = {"singlethread", "block", "device"}
_PROVIDED_BY_THE_DRIVER = {"vprintf", "__assertfail", "__nvvm_reflect"}
_CONSTRAINT = re.compile(r"=?&?[bchrlfd]|[ni]|\d+")
_BYTE_PAIR = "h", "vector<2xi8>"


def ops_by_name(module: ir.Module) -> dict[str, list[ir.Operation]]:
    found: dict[str, list[ir.Operation]] = defaultdict(list)
    advance = ir.WalkResult.ADVANCE

    def visit(op: ir.Operation) -> ir.WalkResult:
        found[op.name].append(op)
        return advance

    module.operation.walk(visit)
    return found


def check_ops(module: ir.Module) -> None:
    """On the module after conversion to the LLVM dialect."""
    for name, ops in ops_by_name(module).items():
        if name != "builtin.module" and not name.startswith(("llvm.", "nvvm.")):
            raise InternalError(f"'{name}' was not lowered to LLVM", source_location(ops[0]))
        if name == "llvm.inline_asm":
            for op in ops:
                _check_inline_ptx(op)
        if name == "llvm.call_intrinsic":
            for intrinsic, op in {op.attributes["intrin"].value: op for op in ops}.items():
                if not _SELECTABLE.match(intrinsic):
                    raise InternalError(f"NVPTX has no intrinsic {intrinsic}", source_location(op))


def check_intrinsics(llvm_ir: str, target: Target) -> None:
    lacking = [names for capability, names in _INTRINSICS_BEHIND.items() if not target.architecture_allows(capability)]
    too_new = re.compile(rf"llvm\.nvvm\..*({'|'.join([_NEEDS_A_LATER_GPU, *lacking])})")
    for name in re.findall(r"\ndeclare [^@\n]*@(llvm\.[\w.]+)", f"\n{llvm_ir}"):
        if too_new.match(name) or not _SELECTABLE.match(name):
            raise InternalError(f"{target.name} has no instruction for {name}")
    scopes = _SCOPES | {"cluster"} if target.architecture_allows("has_clusters") else _SCOPES
    if unknown := set(re.findall(r'syncscope\("([^"]*)"\)', llvm_ir)) - scopes:
        raise InternalError(f"{target.name} has no memory scope {min(unknown)!r}")


def check_calls(undefined: Iterable[str]) -> None:
    for name in undefined:
        if not name.startswith("llvm.") and name not in _PROVIDED_BY_THE_DRIVER:
            raise CompilationError(f"the kernel calls {name}, which libdevice does not define")


def _check_inline_ptx(op: ir.Operation) -> None:
    """The text may be a user's, from `tl.inline_asm_elementwise`."""

    def refuse(reason: str) -> CompilationError:
        return CompilationError(f"inline PTX: {reason}", source_location(op))

    constraints = [item for item in op.attributes["constraints"].value.split(",") if item and item[0] != "~"]
    for constraint in set(constraints):
        if not _CONSTRAINT.fullmatch(constraint):
            raise refuse(f"{constraint!r} is not a constraint; use h, r, l, f or d, with = before an output")
    outputs = sum(constraint[0] == "=" for constraint in constraints)
    if any(constraint[0] == "=" for constraint in constraints[outputs:]):
        raise refuse("the outputs must come before the inputs")
    kinds = [part for kind in op.results.types for part in getattr(kind, "body", [kind])]
    results = len(kinds)
    if (outputs, len(constraints) - outputs) != (results, len(op.operands)):
        raise refuse(
            f"the constraints name {outputs} outputs and {len(constraints) - outputs} inputs, "
            f"but there are {results} and {len(op.operands)}"
        )
    if any(constraint.isdecimal() and int(constraint) >= outputs for constraint in constraints):
        raise refuse("a number among the constraints must be that of an output")
    for constraint, operand in zip(constraints[outputs:], op.operands):
        if constraint in "ni" and not producer(operand, "llvm.mlir.constant"):
            raise refuse(f"the constraint {constraint!r} needs a constant")
    for constraint, kind in zip(constraints, kinds + [operand.type for operand in op.operands]):
        if constraint[-1] in "bch" and isinstance(kind, ir.VectorType) and (constraint[-1], str(kind)) != _BYTE_PAIR:
            raise refuse(f"the constraint {constraint!r} is too narrow for packed values; use r")
    for reference in set(re.findall(r"\$(\$|\d+|\{\d+\}|\{:uid\}|)", op.attributes["asm_string"].value)):
        number = reference.strip("{}")
        if not number or (number.isdecimal() and int(number) >= len(constraints)):
            raise refuse(f"${reference} is none of the {len(constraints)} operands; write $$ for a dollar sign")
