"""Runs small hand-written NVVM kernels.

A kernel is the body of a function. It may use `%tid`, `%block`, `%smem`, its keyword arguments by name, and `%c7` for
an i32 constant. Three shorthands stand for a `getelementptr` and what follows it:

    %x = get %array[%i] : f32        put %x, %array[%i] : f32        %p = at %array[%i] : f32

A pointer whose name starts with `smem` is shared, one that starts with `peer` is in the cluster, the rest are global.
"""

import itertools
import re

import numpy as np
import pytest

from tilec.emulator.memory import GlobalMemory
from tilec.emulator.simulator import simulate
from tilec.errors import KernelFault
from tilec.launch_plan import TensorMap

TENSOR_MAP = "!llvm.ptr {llvm.byval = !llvm.array<128 x i8>, nvvm.grid_constant}"


def expand_shorthands(body):
    numbers = itertools.count()

    def expand(match):
        result, verb, value, array, index, element = match.groups()
        space = 3 if array.startswith("smem") else 7 if array.startswith("peer") else 1
        pointer, name = f"!llvm.ptr<{space}>", result if verb == "at" else f"%address{next(numbers)}"
        text = f"{name} = llvm.getelementptr %{array}[{index}] : ({pointer}, i32) -> {pointer}, {element}"
        if verb == "get":
            text += f" {result} = llvm.load {name} : {pointer} -> {element}"
        if verb == "put":
            text += f" llvm.store {value}, {name} : {element}, {pointer}"
        return text

    return re.sub(r"(?:(%\w+) = )?\b(get|put|at) (?:(%[\w#]+), )?%(\w+)\[(%\w+)\] : ([\w<>]+)", expand, body)


def module_text(body, threads, cluster, arguments, preamble):
    kinds = {np.ndarray: "!llvm.ptr<1>", TensorMap: TENSOR_MAP, int: "i32", float: "f32"}
    signature = ", ".join(f"%{name}: {kinds[type(value)]}" for name, value in arguments.items())
    constants = " ".join(f"%c{n} = arith.constant {n} : i32" for n in sorted(set(re.findall(r"%c(\d+)\b", body))))
    return f"""{preamble}
        llvm.mlir.global external @smem() {{addr_space = 3 : i32, alignment = 1024 : i64}} : !llvm.array<0 x i8>
        llvm.func @kernel({signature}) attributes {{nvvm.kernel, nvvm.reqntid = array<i32: {threads}>,
                                                   nvvm.cluster_dim = array<i32: {cluster}, 1, 1>}} {{
          %tid = nvvm.read.ptx.sreg.tid.x : i32
          %block = nvvm.read.ptx.sreg.ctaid.x : i32
          %smem = llvm.mlir.addressof @smem : !llvm.ptr<3>
          %all = arith.constant -1 : i32
          {constants}
          {expand_shorthands(body)}
          llvm.return
        }}"""


class Runner:
    def __call__(self, body, *, threads=32, blocks=1, cluster=1, preamble="", mapped=(), options=None, **arguments):
        """`mapped` are arrays that the kernel reaches only through tensor maps."""
        self.text = module_text(body, threads, cluster, arguments, preamble)
        arrays = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
        memory = GlobalMemory({**arrays, **{f"mapped{i}": array for i, array in enumerate(mapped)}})
        parameters = [memory.address(name) if name in arrays else value for name, value in arguments.items()]
        return simulate(self.text, (blocks, 1, 1), parameters, memory, **{"shared_bytes": 32768, **(options or {})})

    def line(self, mark):
        """The number of the line with this comment in the last kernel."""
        return self.text[: self.text.index(f"// {mark}")].count("\n") + 1

    def fault(self, message, body, **arguments):
        """The kernel must fault at the line marked `// here`, and name the one marked `// other`."""
        with pytest.raises(KernelFault, match=message) as caught:
            self(body, **arguments)
        if "// here" in body:
            assert caught.value.location.line == self.line("here")
        if "// other" in body:
            assert f":{self.line('other')}:" in caught.value.message
        return caught.value


@pytest.fixture
def run():
    return Runner()
