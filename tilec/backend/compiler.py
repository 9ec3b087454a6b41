"""One kernel on its way from tile IR to SASS. Each stage is made when it is first asked for, and then kept.

MLIR and LLVM are imported only to make a stage, so a kernel that is given its stages needs neither.
"""

from __future__ import annotations

import base64
import functools
import hashlib
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from tilec import config, forks
from tilec.backend import toolkit
from tilec.backend.faults import our_fault
from tilec.backend.register_budget import assemble_in_budget
from tilec.errors import CompilationError, Error, InternalError, LaunchError, OutOfResources
from tilec.language.target_info import GPUTarget
from tilec.launch_plan import LaunchPlan
from tilec.options import Options
from tilec.targets import WARP_SIZE

if TYPE_CHECKING:
    from mlir import ir

STAGES = ("tile", "nvvm", "llvm", "ptx", "cubin", "sass")
_SAVED_TEXTS = ("tile", "nvvm", "ptx")
_SUFFIXES = {"tile": "tile.mlir", "nvvm": "nvvm.mlir", "llvm": "ll", "ptx": "ptx", "cubin": "cubin", "sass": "sass"}


@dataclass
class Products:
    """What is known of a kernel so far. Plain data."""

    stages: dict[str, Any] = field(default_factory=dict)
    plan: LaunchPlan | None = None
    remarks: list[str] | None = None
    written: list[int] | None = None
    ptxas_log: str = ""
    is_edited: bool = False
    """Its IR is a user's, so a later step's failure need not be tilec's fault."""
    unused: list[int] = field(default_factory=list)
    """The parameters that it never touches. They are found with `written`."""


class Metadata(NamedTuple):
    name: str
    hash: str
    target: GPUTarget
    arch: str
    shared: int
    num_warps: int
    num_stages: int
    maxnreg: int | None
    debug: bool
    enable_fp_fusion: bool
    num_ctas: int = 1
    warp_size: int = WARP_SIZE
    global_scratch_size: int = 0


class CompiledKernel:
    """A kernel for one signature and one set of options."""

    def __init__(self, name: str, options: Options, products: Products) -> None:
        self.name, self.options, self.products = name, options, products
        self.asm: Mapping[str, Any] = _Stages(self)
        self.seconds: dict[str, float] = {}
        """The time that each pass and each later step took."""
        self.profile: Any = None
        """Of the last simulated launch, under TILEC_SIM_PROFILE."""
        self.on_progress: Callable[[CompiledKernel], None] = _do_nothing
        """Called when there is more for `to_record` to give."""
        self.refusal: str | None = None
        """Why it is over a resource limit, where that is known already."""
        self.launcher: Callable[..., Any] | None = None
        """Takes a grid and the arguments. The kernel that it was compiled from sets it."""
        self._lowered_plan: LaunchPlan | None = None

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        """Launches it, on arguments in the order of the kernel's parameters. Others than it suits get a new variant."""
        if self.launcher is None:
            raise LaunchError(f"this {self.name} was not compiled from a function in this process; launch its kernel")
        return functools.partial(self.launcher, grid)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"launcher": None}

    @classmethod
    def build(cls, name: str, options: Options, make_module: Callable[[], ir.Module], through: str) -> CompiledKernel:
        """Compiles up to the stage `through`, without printing and parsing the IR on the way."""
        from tilec.backend.pass_manager import verify_own_work
        from tilec.ir.context import ir_scope

        kernel = cls(name, options, Products())
        with ir_scope():
            start = time.perf_counter()
            module = make_module()
            kernel.seconds["frontend"] = time.perf_counter() - start
            kernel._keep_module("tile", module)
            with kernel._step("verifying the frontend's IR", "tile"):
                verify_own_work(module) if config.verify_each() else module.operation.verify()
            if through != "tile":
                kernel._lower(module, through)
        kernel.asm[through]
        return kernel

    def rebuilt(self, options: Options, through: str) -> CompiledKernel:
        """The same tile IR, compiled under other options."""
        from tilec.ir.module import set_options

        def make_module() -> ir.Module:
            module = self._parse("tile")
            set_options(module, options)
            return module

        return CompiledKernel.build(self.name, options, make_module, through)

    def to_record(self) -> dict[str, Any]:
        """What a launch needs, as JSON's types. The other stages can be made again from these."""
        products = self.products
        return {
            "name": self.name,
            "options": asdict(self.options),
            "texts": {stage: products.stages[stage] for stage in _SAVED_TEXTS if stage in products.stages},
            "cubin": base64.b64encode(products.stages.get("cubin", b"")).decode(),
            "plan": products.plan and products.plan.to_json(),
            "remarks": products.remarks,
            "written": products.written,
            "unused": products.unused,
            "ptxas_log": products.ptxas_log,
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> CompiledKernel:
        stages = record["texts"] | ({"cubin": base64.b64decode(record["cubin"])} if record["cubin"] else {})
        plan = record["plan"] and LaunchPlan.from_json(record["plan"])
        products = Products(stages, plan, record["remarks"], record["written"], record["ptxas_log"])
        products.unused = record.get("unused", [])
        # What has no `planning` is from the first release, which took warps and stages as given.
        return cls(record["name"], Options(**{"planning": "given", **record["options"]}), products)

    @property
    def plan(self) -> LaunchPlan:
        if self.products.plan is None:
            self.asm["nvvm"]
        assert self.products.plan is not None
        return self.products.plan

    @property
    def lowered_plan(self) -> LaunchPlan:
        """That of `asm["nvvm"]`. It is not `plan` if an earlier tilec made the PTX, and this one made that stage."""
        self.asm["nvvm"]
        return self._lowered_plan or self.plan

    @property
    def remarks(self) -> list[str]:
        """What each load and dot became, and why any missed a faster path."""
        if self.products.remarks is None:
            self.asm["nvvm"]
        return list(self.products.remarks or ())

    @property
    def written(self) -> list[int]:
        """The positions of the parameters through which the kernel may write."""
        if self.products.written is None:
            with self._parsed() as module:
                self._find_written(module)
            self.on_progress(self)
        return self.products.written or []

    @property
    def shared_bytes(self) -> int:
        return self.plan.shared_bytes

    @property
    def cubin(self) -> toolkit.Cubin:
        return toolkit.Cubin(self.asm["cubin"], self.products.ptxas_log)

    @property
    def registers(self) -> int:
        """Per thread."""
        return self.cubin.registers

    @property
    def spill_bytes(self) -> int:
        """Per thread."""
        return self.cubin.spill_bytes

    # Triton's names. It counts spills in registers.
    n_regs = registers

    @property
    def n_spills(self) -> int:
        return self.spill_bytes // 4

    @property
    def hash(self) -> str:
        return hashlib.sha256(self.asm["tile"].encode()).hexdigest()

    @property
    def metadata(self) -> Metadata:
        """Triton's summary. Warps and stages are the launch's; `plan` has what was made of them."""
        options, target = self.options, GPUTarget.named(self.options.target)
        given = options.num_warps, options.num_stages, options.maxnreg, options.debug, options.enable_fp_fusion
        return Metadata(self.name, self.hash, target, f"sm{target.arch}", self.shared_bytes, *given)

    def _init_handles(self) -> None:
        """Programs written for Triton call this before they read `n_regs`."""
        self.asm["cubin"]

    def interpretable(self) -> str:
        """The tile IR with the meaning that these options give it, and with any roles of warps spelt out."""
        text = str(self.asm["tile"])
        is_explicit = any(f'"tile.{name}"' in text for name in ("ring", "mma", "pin", "is_producer"))
        names = ["check-schedule", "assign-roles"] * is_explicit + ["widen-offsets"] * self.options.wide_offsets
        if not names:
            return text
        from tilec.backend.pass_manager import print_module, remaining_passes, run_passes

        with self._parsed() as module:
            run_passes(module, [name for name in names if name in remaining_passes(module)], text=text)
            return print_module(module)

    def __repr__(self) -> str:
        return f"<compiled kernel {self.name} for {self.options.target}>"

    def _make(self, stage: str) -> None:
        if self.refusal:
            raise OutOfResources(self.refusal)
        if stage in ("nvvm", "llvm"):
            with self._parsed("nvvm" if "nvvm" in self.products.stages else "tile") as module:
                self._lower(module, stage)
        elif stage == "ptx":
            from tilec.backend import llvm

            llvm_ir = self.asm["llvm"]
            with self._step("generating PTX", stage):
                self._keep(stage, llvm.emit_ptx(llvm_ir, self.options))
        elif stage == "cubin":
            ptx = self.asm["ptx"]
            with self._step("assembling PTX", stage):
                self._assemble(ptx)
        elif stage == "sass":
            self._keep(stage, toolkit.disassemble(self.asm["cubin"]))

    def _lower(self, module: ir.Module, through: str) -> None:
        """Takes tile IR, or IR that is lowered already, to the stage "nvvm", or to "llvm" if a later one is wanted."""
        from tilec.ir.verify import is_lowered

        if not is_lowered(module):
            self._run_pipeline(module)
        if through == "nvvm" or config.dump_dir():
            with self._step("printing the lowered IR", "nvvm"):
                module.operation.verify()
                self._keep_module("nvvm", module)
        if through != "nvvm":
            from tilec.backend import llvm

            with self._step("translating to LLVM IR", "llvm"):
                self._keep("llvm", llvm.translate(module, self.options))

    def _run_pipeline(self, module: ir.Module) -> None:
        from tilec.backend.pass_manager import remaining_passes, run_passes
        from tilec.ir.declare import attribute, plain_data
        from tilec.ir.hardware import LAUNCH
        from tilec.ir.module import remarks_of

        numbers = itertools.count(1)

        def after_pass(name: str, module: ir.Module, seconds: float) -> None:
            self.seconds[name] = self.seconds.get(name, 0.0) + seconds
            self._dump_module(f"{next(numbers):02}-{name}.mlir", module)

        if self.products.written is None:
            self._find_written(module)
        names = remaining_passes(module)
        run_passes(module, names, text=self.asm["tile"], verify_each=config.verify_each(), after_pass=after_pass)
        if (plan := attribute(module.operation, LAUNCH)) is None:
            raise CompilationError("the pipeline must include lower-to-nvvm")
        self._lowered_plan = LaunchPlan.from_fields(plain_data(plan))
        if self.products.plan is None or "ptx" not in self.products.stages:
            self.products.plan = self._lowered_plan
        self.products.remarks = remarks_of(module)

    def _find_written(self, module: ir.Module) -> None:
        from tilec.analysis.memory import unused_parameters, written_parameters

        with self._step("finding the written arguments", "nvvm"):
            self.products.unused = unused_parameters(module)
            self.products.written = written_parameters(module)

    def _assemble(self, ptx: str) -> None:
        options = self.options
        run = functools.partial(
            toolkit.assemble, architecture=options.gpu.architecture, fp_fusion=options.enable_fp_fusion
        )
        try:
            budgeted, cubin = assemble_in_budget(ptx, self.products.plan, options, run)
        except toolkit.Rejected as error:
            if "tile.inline_ptx" in self.asm["tile"]:
                raise CompilationError(f"{self.name} does not assemble; check its inline PTX. {error}") from None
            raise InternalError(error.message) from None
        if budgeted != ptx:
            self._keep("ptx", budgeted)
        self.products.ptxas_log = cubin.log
        self._keep("cubin", cubin.image)
        self._dump("ptxas.log", cubin.log)

    @contextmanager
    def _parsed(self, stage: str = "tile") -> Iterator[ir.Module]:
        from tilec.ir.context import ir_scope

        with ir_scope():
            yield self._parse(stage)

    def _parse(self, stage: str) -> ir.Module:
        """MLIR's parser is the quicker, but forgets the names of loops' arguments, which the dumps show."""
        from mlir import ir

        from tilec.ir.migrate import migrate, with_current_names
        from tilec.ir.parse import parse_module

        text = self.asm[stage]
        return parse_module(text) if config.dump_dir() else migrate(ir.Module.parse(with_current_names(text)))

    @contextmanager
    def _step(self, doing: str, stage: str) -> Iterator[None]:
        """Times a step, and takes the blame for any failure that does not name the user's mistake."""
        start = time.perf_counter()
        try:
            yield
        except Exception as error:
            if isinstance(error, Error) and not isinstance(error, InternalError):
                raise
            if self.products.is_edited:
                raise CompilationError(f"{doing} failed for the IR given: {error}") from None
            if self.options.passes:
                from tilec.backend.pipeline import departures, pipeline

                if edits := departures(pipeline(self.options), self.options):
                    raise CompilationError(f"{doing} failed, under a pipeline that {edits}: {error}") from None
            raise our_fault(doing, error, self.asm["tile"], [f"--emit={stage}"]) from error
        self.seconds[doing] = time.perf_counter() - start

    def _keep(self, stage: str, content: str | bytes) -> None:
        self.products.stages[stage] = content
        self._dump(f"{self.name}.{_SUFFIXES[stage]}", content)

    def _keep_module(self, stage: str, module: ir.Module) -> None:
        from tilec.backend.pass_manager import print_module

        self.products.stages[stage] = print_module(module)
        self._dump_module(f"{self.name}.{_SUFFIXES[stage]}", module)

    def _dump_module(self, filename: str, module: ir.Module) -> None:
        if config.dump_dir():
            from tilec.ir.printer import readable

            self._dump(filename, readable(module))

    def _dump(self, filename: str, content: str | bytes) -> None:
        if not (root := config.dump_dir()):
            return
        folder = root / f"{self.name}-{hashlib.sha256(self.asm['tile'].encode()).hexdigest()[:8]}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / filename).write_bytes(content.encode() if isinstance(content, str) else content)
        except OSError as error:
            raise Error(f"cannot write to TILEC_DUMP_DIR: {error}") from None


def _do_nothing(kernel: CompiledKernel) -> None:
    pass


class _Stages(Mapping[str, Any]):
    """Text for every stage but "cubin", which is bytes."""

    def __init__(self, kernel: CompiledKernel) -> None:
        self._kernel = kernel

    def __getitem__(self, stage: str) -> Any:
        stages = self._kernel.products.stages
        if stage not in stages:
            if stage not in STAGES:
                raise KeyError(f"there is no stage {stage!r}; the stages are {', '.join(STAGES)}")
            with forks.postponed():
                self._kernel._make(stage)
            if stage == "cubin" or stage in _SAVED_TEXTS:
                self._kernel.on_progress(self._kernel)
        return stages[stage]

    def __contains__(self, stage: object) -> bool:
        return stage in STAGES

    def __iter__(self) -> Iterator[str]:
        return iter(STAGES)

    def __len__(self) -> int:
        return len(STAGES)
