"""The interpreter on IR built op by op, so that a fault of the frontend cannot hide one here."""

from contextlib import contextmanager

import numpy as np
import pytest
from mlir import ir

from tilec.emulator.interpreter import interpret
from tilec.emulator.interpreter.program import MEANINGS
from tilec.emulator.memory import GlobalMemory
from tilec.errors import CompilationError, KernelFault, LaunchError
from tilec.ir import builder as b
from tilec.ir import gpu_ops, ops, upstream
from tilec.ir.context import ir_scope
from tilec.ir.declare import Op
from tilec.ir.module import Parameter, add_function, add_kernel, kernel_of, new_module
from tilec.ir.parse import parse_module
from tilec.ir.semantics import dtype_named
from tilec.ir.traverse import body_of, producer, values_in
from tilec.ir.types import (
    FLOAT_BITS,
    INTEGER_BITS,
    element_name,
    named,
    pointee_of,
    pointer_to,
    shape_of,
    tile_type,
    with_element,
)
from tilec.options import Options

pytestmark = pytest.mark.filterwarnings("error")
ELEMENTS = {dtype_named(name): name for name in (*INTEGER_BITS, *FLOAT_BITS)}


class Kernel:
    """Its parameters are attributes. Leaving `with kernel.building()` sets `text`."""

    def __init__(self, **arguments):
        self.arguments = arguments

    @contextmanager
    def building(self):
        with ir_scope(), ir.Location.file("kernel.py", 7, 1):
            self.module = new_module(Options())
            parameters = [Parameter(name, self.type_of(given)) for name, given in self.arguments.items()]
            body = body_of(add_kernel(self.module, "kernel", parameters))
            vars(self).update(zip(self.arguments, body.arguments))
            with ir.InsertionPoint(body):
                yield self
                b.create("func.return")
            self.text = self.module.operation.get_asm(enable_debug_info=True)

    @staticmethod
    def type_of(given):
        element = named(ELEMENTS[given.dtype])
        return pointer_to(element) if isinstance(given, np.ndarray) else element

    def combiner(self, elements, build):
        types = [named(element) for element in elements]
        body = body_of(add_function(self.module, "combine", types * 2, types))
        with ir.InsertionPoint(body):
            b.create("func.return", build(*body.arguments))
        return ir.FlatSymbolRefAttr.get("combine")

    def run(self, grid=(1, 1, 1), observe=None):
        arrays = {name: given for name, given in self.arguments.items() if isinstance(given, np.ndarray)}
        memory = GlobalMemory(arrays)
        numbers = [memory.address(name) if name in arrays else x.item() for name, x in self.arguments.items()]
        interpret(self.text, grid, numbers, memory, observe)


@contextmanager
def running(grid=(1, 1, 1), **arguments):
    with Kernel(**arguments).building() as kernel:
        yield kernel
    kernel.run(grid)


def indices(shape):
    return b.reshape(b.coordinates([int(np.prod(shape))], 0), shape) if shape else b.constant(0)


def at(pointer, offset):
    pointers = b.splat(pointer, shape_of(offset))
    return b.value("tile.addptr", [pointers, offset], pointers.type)


def everywhere(model):
    return b.constant(1, with_element(model, named("i1")))


def load(pointer, shape=(), offset=None, mask=None, other=0):
    pointers = at(pointer, offset or indices(shape))
    fill = b.constant(other, with_element(pointers, pointee_of(pointer)))
    return b.value("tile.load", [pointers, mask or everywhere(pointers), fill], fill.type)


def store(pointer, value, offset=None):
    b.create("tile.store", [at(pointer, offset or indices(shape_of(value))), everywhere(value), value])


def program_id(axis):
    return b.value("tile.program_id", [], named("i32"), axis=axis)


@pytest.mark.parametrize("element", ELEMENTS.values())
def test_a_masked_load_fills_and_touches_nothing_under_its_mask(element):
    x, out = np.array([1, 0, 1]).astype(dtype_named(element)), np.zeros(5, dtype_named(element))
    with running(x=x, out=out) as k:
        store(k.out, load(k.x, (5,), mask=b.compare("slt", indices((5,)), 3), other=1))
    assert out.astype(float).tolist() == [1, 0, 1, 1, 1]


def test_scalar_arguments_take_their_types():
    out, wide = np.zeros(1, np.float32), np.zeros(1, np.int64)
    with Kernel(out=out, wide=wide, x=np.float32(0), n=np.int64(0)).building() as k:
        store(k.out, k.x)
        store(k.wide, k.n)
    memory = GlobalMemory({"out": out, "wide": wide})
    interpret(k.text, (1, 1, 1), [memory.address("out"), memory.address("wide"), 0.1, 2**64 - 2], memory)
    assert (out[0], wide[0]) == (np.float32(0.1), -2)
    with pytest.raises(LaunchError, match="takes 4 arguments, not 1"):
        interpret(k.text, (1, 1, 1), [0], memory)


@pytest.mark.parametrize("grid, expected", [((2, 1, 2), [0, 1, 2, 3]), ((2, 0, 2), [-1] * 4)])
def test_programs_run_in_order_and_an_empty_grid_runs_none(grid, expected):
    counter, out = np.zeros(1, np.int32), np.full(4, -1, np.int32)
    with running(grid, counter=counter, out=out) as k:
        width, ticket = b.value("tile.num_programs", [], named("i32"), axis=0), load(k.counter)
        store(k.counter, b.arith("addi", ticket, 1))
        store(k.out, ticket, b.arith("addi", b.arith("muli", program_id(2), width), program_id(0)))
    assert out.tolist() == expected


def test_an_access_that_lands_in_a_neighbouring_argument_is_a_fault():
    both = np.zeros(20, np.float32)
    with pytest.raises(KernelFault) as caught, running((3, 1, 1), x=both[:10], y=both[10:]) as k:

        def trip(index, pointer):
            load(pointer, (4,), mask=b.compare("ne", indices((4,)), 0))
            return [at(pointer, b.constant(4))]

        b.for_loop(b.constant(-1), program_id(0), b.constant(1), [k.x], trip)
    assert str(caught.value).startswith("kernel.py:7:1: program (2, 0, 0): out-of-bounds read")
    assert "element 10 of 'x'" in str(caught.value) and "index [2]" in str(caught.value)


def test_a_pointer_from_a_table_or_a_choice_may_reach_any_argument():
    x, y, out = np.array([5], np.int32), np.array([7], np.int32), np.zeros(2, np.int32)
    with running((2, 1, 1), table=np.array([y.ctypes.data]), x=x, y=y, out=out) as k:
        listed = b.value("tile.ptr_cast", [load(k.table)], k.x.type)
        chosen = b.select(b.compare("eq", program_id(0), 0), k.x, k.y)
        store(k.out, b.arith("addi", load(listed), load(chosen)), program_id(0))
    assert out.tolist() == [12, 14]


@pytest.mark.parametrize(
    "name, attributes, expected",
    [
        ("permute", {"order": (2, 0, 1)}, lambda x: x.transpose(2, 0, 1)),
        ("slice", {"axis": 2, "start": 3, "step": -2}, lambda x: x[:, :, 3::-2]),
        ("concat", {"axis": 1}, lambda x: np.concatenate([x, x], 1)),
        ("gather", {"axis": 2}, lambda x: np.take_along_axis(x, (x - 2).clip(0, 3), 2)),
    ],
)
def test_moving_elements(name, attributes, expected):
    x = np.arange(24, dtype=np.int32).reshape(2, 3, 4)
    out = np.zeros(expected(x).shape, np.int32)
    with running(x=x, out=out) as k:
        tile = load(k.x, x.shape)
        second = {"concat": [tile], "gather": [b.arith("subi", tile, 2)]}.get(name, [])
        store(k.out, b.value(f"tile.{name}", [tile, *second], tile_type(out.shape, named("i32")), **attributes))
    assert np.array_equal(out, expected(x))


def dot(left, right, total, **attributes):
    with running(a=left, b=right, c=total) as k:
        operands = [load(k.a, left.shape), load(k.b, right.shape), load(k.c, total.shape)]
        store(k.c, b.value("tile.dot", operands, operands[2].type, **attributes))
    return total


@pytest.mark.parametrize(
    "element, accumulator", [("bf16", "f32"), ("f16", "f16"), ("f8E5M2", "f32"), ("i8", "i32"), ("f64", "f64")]
)
def test_a_batched_dot(element, accumulator):
    left, right = np.arange(30).reshape(2, 3, 5) % 7 - 3, np.arange(40).reshape(2, 5, 4) % 5 - 2
    got = dot(
        left.astype(dtype_named(element)),
        right.astype(dtype_named(element)),
        np.ones((2, 3, 4), dtype_named(accumulator)),
    )
    assert np.array_equal(got, left @ right + 1)


@pytest.mark.parametrize("precision, expected", [("tf32", 1 + 2**-10), ("ieee", 1 + 2**-10 + 2**-11)])
def test_tf32_drops_low_bits(precision, expected):
    left, right, total = (np.full((1, 1), x, np.float32) for x in (1 + 2**-10 + 2**-11, 1, 0))
    assert dot(left, right, total, precision=precision) == expected


@pytest.mark.parametrize("shape, axis", [((1,), 0), ((13,), 0), ((6, 5), 0), ((2, 7, 3), 1)])
def test_a_reduction_of_two_tiles_whose_combiner_branches(shape, axis):
    x = np.random.default_rng(0).integers(0, 4, shape, np.int32)
    out = np.zeros_like(x.sum(axis, keepdims=True), np.int32)

    def larger(left, left_index, right, right_index):
        keeps_left = b.compare("sge", left, right)
        arms = (lambda: [left, left_index], lambda: [right, right_index])
        return b.if_else(keeps_left, *arms, [left.type] * 2).results

    with running(x=x, out=out) as k:
        reduced = tile_type(shape[:axis] + shape[axis + 1 :], named("i32"))
        tiles, combiner = [load(k.x, shape), b.coordinates(shape, axis)], k.combiner(["i32"] * 2, larger)
        store(k.out, b.create("tile.reduce", tiles, [reduced] * 2, axis=axis, combiner=combiner).results[1])
    assert np.array_equal(out, x.argmax(axis, keepdims=True))


@pytest.mark.parametrize("reverse, expected", [(False, [0, 3, 3, 3, 5, 5, 7]), (True, [3, 3, 5, 5, 5, 7, 7])])
def test_a_scan_keeps_the_order_of_its_operands(reverse, expected):
    x = np.array([[0, 3, 0, 0, 5, 0, 7]] * 2, np.int32)
    with running(x=x) as k:
        combiner = k.combiner(["i32"], lambda earlier, later: [b.select(b.compare("ne", later, 0), later, earlier)])
        tile = load(k.x, x.shape)
        store(k.x, b.value("tile.scan", [tile], tile.type, axis=1, combiner=combiner, reverse=reverse))
    assert x.tolist() == [expected] * 2


@pytest.mark.parametrize(
    "kind, cells, olds",
    [
        ("add", [3, 6], [1, 1, 4, 0, 0]),
        ("max", [3, 5], [1, 1, 3, 0, 3]),
        ("umax", [-4, 5], [1, 1, 3, 0, -4]),
        ("xchg", [3, 5], [1, 1, 3, 0, -4]),
        ("cas", [3, 5], [1, 1, 3, 0, 3]),
    ],
)
def test_atomics_on_one_address_take_turns(kind, cells, olds):
    memory, values = np.ones(2, np.int32), np.array([3, 5, -4, 9, 3], np.int32)
    with running(memory=memory, cells=np.array([0, 1, 0, 99, 0], np.int32), values=values) as k:
        cell, value = load(k.cells, (5,)), load(k.values, (5,))
        target = [at(k.memory, cell), b.compare("slt", cell, 2)]
        if kind == "cas":
            old = b.value("tile.atomic_cas", [*target, b.constant(1, value.type), value], value.type)
        else:
            old = b.value("tile.atomic", [*target, value], value.type, kind=kind)
        store(k.values, old)
    assert (memory.tolist(), values.tolist()) == (cells, olds)


def test_a_while_loop():
    out = np.array([100], np.int32)
    with running(out=out) as k:
        i32 = named("i32")
        loop = b.create("scf.while", [b.constant(1)], [i32], 2)
        test, body = (region.blocks.append(i32) for region in loop.regions)
        with ir.InsertionPoint(test):
            b.create("scf.condition", [b.compare("slt", test.arguments[0], load(k.out)), test.arguments[0]])
        with ir.InsertionPoint(body):
            b.create("scf.yield", [b.arith("muli", body.arguments[0], 3)])
        store(k.out, loop.result)
    assert out[0] == 243


def test_a_loop_with_no_step_is_a_fault():
    with pytest.raises(KernelFault, match="never ends"), running(step=np.int32(0)) as k:
        b.for_loop(b.constant(0), b.constant(1), k.step, [], lambda index: [])


def promise(kind, values, contents):
    contents = np.array(contents, np.int32)
    with running(x=contents) as k:
        tile = load(k.x, contents.shape)
        b.value("tile.hint", [tile], tile.type, kind=kind, values=values)


@pytest.mark.parametrize(
    "kind, values, kept, broken",
    [
        ("multiple_of", (8,), 16, 12),
        ("multiple_of", (4,), [8, 9, 10, 4, 5, 0], [8, 9, 10, 5, 6, 0]),
        ("multiple_of", (1, 4), [[0, 1], [8, 9]], [[0, 1], [6, 7]]),
        ("contiguous", (3,), [5, 6, 7, 1, 2], [5, 6, 7, 1, 3]),
        ("contiguous", (2, 1), [[0, 7], [1, 8]], [[0, 1], [2, 3]]),
        ("constant", (2,), [4, 4, 9, 9], [4, 9, 9, 4]),
    ],
)
def test_hints_are_checked(kind, values, kept, broken):
    promise(kind, values, kept)
    with pytest.raises(KernelFault, match=r"kernel.py:7.*the hint .* is false"):
        promise(kind, values, broken)


def test_hints_on_pointers_count_bytes():
    def hint(first):
        storage = np.zeros(32, np.float32)
        with running(x=storage[-storage.ctypes.data % 16 // 4 + first :]) as k:
            pointers = at(k.x, indices((8,)))
            b.value("tile.hint", [pointers], pointers.type, kind="contiguous", values=(8,))
            b.value("tile.hint", [pointers], pointers.type, kind="multiple_of", values=(16,))

    hint(4)
    with pytest.raises(KernelFault, match=r"multiple_of\(16\) is false"):
        hint(2)


def test_an_assertion_names_the_first_false_element():
    with pytest.raises(KernelFault, match=r"assertion failed: too big \(at index \[1, 1\]"), running():
        b.create("tile.assert", [b.compare("slt", indices((2, 3)), 4)], message="too big")


def test_printing(capsys):
    with running():
        row = b.arith("subi", indices((2,)), 1)
        b.create("tile.print", [row, b.constant(0.5, "bf16")], prefix="v: ", unsigned=(0,))
        b.create("tile.print", [b.constant(-2, "i8")], prefix="h", hex=True)
        b.create("tile.print", [], prefix="here")
    assert capsys.readouterr().out.splitlines() == [
        "pid (0, 0, 0) idx (0) v: (operand 0) 4294967295",
        "pid (0, 0, 0) idx (1) v: (operand 0) 0",
        "pid (0, 0, 0) idx () v: (operand 1) 0.500000",
        "pid (0, 0, 0) idx () h: 0xfe",
        "pid (0, 0, 0) here",
    ]


def test_extern_calls_libdevice_or_says_that_it_cannot():
    def call(symbol):
        x = np.array([3, 5], np.float32)
        with running(x=x) as k:
            tile = load(k.x, (2,))
            store(k.x, b.value("tile.extern", [tile, b.constant(4, tile.type)], tile.type, symbol=symbol))
        return x

    assert call("__nv_powf").tolist() == [81, 625]
    with pytest.raises(CompilationError, match="kernel.py:7:1: __nv_unheard_of runs only on a GPU"):
        call("__nv_unheard_of")


def inline_ptx(text, constraints, x, out, pack=1):
    with running(x=x, out=out) as k:
        tile = load(k.x, x.shape)
        result = with_element(tile, pointee_of(k.out))
        store(k.out, b.value("tile.inline_ptx", [tile], result, text=text, constraints=constraints, pack=pack))
    return out


def test_inline_ptx_packs_narrow_elements_into_registers():
    x, halves = np.arange(8, dtype=np.int8).reshape(2, 4), np.array([1, 2, 3], np.float16)
    text = "{ prmt.b32 $0, $2, 0, 0x4243; prmt.b32 $1, $2, 0, 0x4041; }"
    assert np.array_equal(inline_ptx(text, "=r,=r,r", x, np.zeros(x.shape, np.int16), pack=4), x[:, ::-1])
    assert inline_ptx("cvt.f32.f16 $0, $1;", "=f,h", halves, np.zeros(3, np.float32)).tolist() == [1, 2, 3]


@pytest.mark.parametrize("text", ["mov.u32 $0, %tid.x;", "ld.shared.u32 $0, [$1];", "unheard.of $0, $1;"])
def test_inline_ptx_that_is_not_arithmetic_is_refused(text):
    with pytest.raises(CompilationError, match="kernel.py:7:1: the interpreter cannot run"):
        inline_ptx(text, "=r,r", np.zeros(4, np.int32), np.zeros(4, np.int32))


def test_an_observer_sees_every_value_in_the_shape_and_type_of_the_ir():
    with Kernel(x=np.ones(4, np.float16)).building() as k:
        tile = load(k.x, (4,))
        b.for_loop(b.constant(0), b.constant(3), b.constant(1), [tile], lambda _, x: [b.arith("addf", x, x)])
    seen = {}
    k.run(observe=lambda index, contents: seen.setdefault(index, []).append(contents))
    with ir_scope():
        values = values_in(kernel_of(module := parse_module(k.text)))
        assert sorted(seen) == list(range(len(values))) and module
        for index, value in enumerate(values):
            dtype = dtype_named(element_name(value))
            assert all((x.shape, x.dtype) == (shape_of(value), dtype) for x in seen[index])
        (doubled,) = (index for index, value in enumerate(values) if producer(value, "arith.addf"))
    assert [x[0] for x in seen[doubled]] == [2, 4, 8]


def test_every_op_has_a_meaning():
    """`tilec-opt --verify-each-run` and `from_ir` run the IR after any pass."""
    kinds = {kind for module in (ops, gpu_ops) for kind in vars(module).values() if isinstance(kind, type)}
    leaves = {kind for kind in kinds if issubclass(kind, Op) and not kind.__subclasses__()}
    lacking = {kind for kind in leaves if kind.__module__ != upstream.__name__ and not MEANINGS.keys() & kind.__mro__}
    assert lacking == {gpu_ops.IsProducer}, "which `assign-roles` replaces before a run"
