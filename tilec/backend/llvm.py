"""From the NVVM-level module to LLVM IR, with upstream MLIR, and from there to PTX, with llvmlite."""

import functools
import re
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
from mlir import ir
from mlir._mlir_libs._mlirDialectsLLVM import translate_module_to_llvmir
from mlir.passmanager import PassManager

from tilec import forks
from tilec.backend import llvm_checks, toolkit
from tilec.backend.ptxas_faults import avoid_ptxas_faults
from tilec.options import Options
from tilec.targets import THREAD_REGISTERS, Target

_TRIPLE = "nvptx64-nvidia-cuda"
_TO_LLVM_DIALECT = (
    "builtin.module(convert-scf-to-cf,convert-nvvm-to-llvm,convert-to-llvm,reconcile-unrealized-casts,"
    "ensure-debug-info-scope-on-llvm-func{emission-kind=DebugDirectivesOnly})"
)
_WARP_WIDE_ASM = re.compile(r'( asm (?:sideeffect |"[^"\n]*\.sync).*\))((?: #\d+)?(?:, !\S+ !\d+)*)$', re.MULTILINE)
_FEW_PASSES = ("sroa", "instruction_combine", "simplify_cfg", "loop_rotate", "aggressive_dce", "simplify_cfg")
_FILE_NAME = re.compile(r'^\t\.file\t.*(?="$)', re.MULTILINE)
_CONTRACT = re.compile(r"(= f(?:add|sub|mul|neg)\b[a-z ]*?) contract\b")

forks.hold_while_forking(llvm.ffi.lib._lock)


def translate(module: ir.Module, options: Options) -> str:
    """LLVM IR, not yet optimised. The module is converted in place."""
    module.operation.verify()
    if options.maxnreg is not None:
        _limit_registers(module, min(options.maxnreg, THREAD_REGISTERS))
    # The translation takes default alignments from the data layout, and folds addresses by it.
    module.operation.attributes["llvm.target_triple"] = ir.StringAttr.get(_TRIPLE)
    module.operation.attributes["llvm.data_layout"] = ir.StringAttr.get(str(_machine(options.gpu).target_data))
    manager = PassManager.parse(_TO_LLVM_DIALECT)
    manager.enable_verifier(False)
    manager.run(module.operation)
    module.operation.verify()
    llvm_checks.check_ops(module)
    text: str = translate_module_to_llvmir(module.operation)
    if not options.enable_fp_fusion:
        text = _CONTRACT.sub(r"\1", text)
    # Without `convergent`, LLVM may copy a warp-wide instruction into both arms of a divergent branch.
    return _WARP_WIDE_ASM.sub(r"\1 convergent\2", text)


def emit_ptx(llvm_ir: str, options: Options) -> str:
    llvm_checks.check_intrinsics(llvm_ir, options.gpu)
    machine = _machine(options.gpu)
    # A context of its own gives back all the memory of this compilation.
    with llvm.create_context() as context, llvm.parse_assembly(llvm_ir, context) as module:
        if "@__nv_" in llvm_ir:
            _link_libdevice(module, context)
        llvm_checks.check_calls([function.name for function in module.functions if function.is_declaration])
        module.verify()
        _optimize(module, machine, in_full="@__nv_" in llvm_ir or "@llvm.nvvm.cp.async.c" in llvm_ir)
        ptx: str = machine.emit_assembly(module)
    ptx = _FILE_NAME.sub(lambda name: name[0].replace('\\"', "\\042"), ptx)  # ptxas ends a string at any quote.
    # Comments quote the user's paths, and ptxas takes only ASCII.
    return avoid_ptxas_faults(ptx).encode("ascii", "replace").decode()


def _limit_registers(module: ir.Module, registers: int) -> None:
    """A kernel that deals registers out among its warps has already fixed its count."""
    if "nvvm.setmaxregister" in llvm_checks.ops_by_name(module):
        return
    for function in module.body.operations:
        if "nvvm.kernel" in function.attributes:
            function.attributes["nvvm.maxnreg"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), registers)


@functools.cache
def _start_llvm() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.set_option("tilec", "--nvptx-short-ptr")
    # Straight-line strength reduction is quadratic in a block's addresses, and ptxas does as well without it.
    llvm.set_option("tilec", "--opt-disable=slsr")


@functools.cache
def _machine(target: Target) -> Any:
    if target.is_outside:  # LLVM ends the process if the PTX version is too old for the architecture.
        toolkit.check_target(target)
    _start_llvm()
    features = f"+ptx{target.ptx_version}"
    return llvm.Target.from_triple(_TRIPLE).create_target_machine(target.architecture, features, opt=3)


def _link_libdevice(module: Any, context: Any) -> None:
    called = frozenset(function.name for function in module.functions if function.name.startswith("__nv_"))
    part = _part_of_libdevice(toolkit.find_libdevice(), module.triple, module.data_layout, called)
    module.link_in(llvm.parse_bitcode(part, context))
    for function in module.functions:
        if function.linkage == llvm.Linkage.linkonce_odr:
            function.linkage = "internal"


@functools.lru_cache(256)
def _part_of_libdevice(path: Path, triple: str, data_layout: str, names: frozenset[str]) -> bytes:
    """These functions and what they call. Reading all of it takes as long as a small kernel's passes."""
    declarations = "\n".join(f'declare void @"{name}"()' for name in sorted(names))
    with llvm.create_context() as context, llvm.parse_assembly(declarations, context) as part:
        library = llvm.parse_bitcode(path.read_bytes(), context)
        part.triple = library.triple = triple
        part.data_layout = library.data_layout = data_layout
        for function in library.functions:
            if not function.is_declaration and function.linkage == llvm.Linkage.external:
                function.linkage = "linkonce_odr"  # The linker then takes only the functions that are called.
        part.link_in(library)
        return bytes(part.as_bitcode())


def _optimize(module: Any, machine: Any, in_full: bool) -> None:
    """The lowering has chosen the vectors and merged twins, and ptxas hoists and unrolls, so a few passes mostly do.

    libdevice needs the full set, and loops of `cp.async`, which are full of addresses, gain from it.
    """
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.loop_interleaving = tuning.loop_vectorization = tuning.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, tuning)
    manager = builder.getModulePassManager() if in_full else llvm.create_new_module_pass_manager()
    for name in () if in_full else _FEW_PASSES:
        getattr(manager, f"add_{name}_pass")()
    manager.run(module, builder)
    llvm.newpassmanagers.NewPassManager._dispose(manager)  # llvmlite's `close` finds a base class's empty one first.
    manager.detach()
