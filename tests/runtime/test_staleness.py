"""Whatever a compile read is read again at the next launch: in memory, on the warm path, and on disk."""

import collections
import dataclasses
import enum
import functools
import linecache
import os
import sys
import types
import typing

import numpy as np
import pytest

import tilec
import tilec.frontend
import tilec.language as tl
from tilec.runtime.cache.fingerprint import fingerprint
from tilec.runtime.launch.launchable import Launchable
from tilec.signature import constant_key
from tilec.tuning.autotune import _as_key

NAMES = {"tilec": tilec, "tl": tl, "np": np, "os": os, "enum": enum, "functools": functools}
NAMES |= {"dataclass": dataclasses.dataclass, "NS": types.SimpleNamespace, "NamedTuple": typing.NamedTuple}
NAMES |= {"collections": collections, "Module": types.ModuleType}
HELPERS = "@tilec.jit\ndef one():\n return 1\n@tilec.jit\ndef two():\n return 2\n@tilec.jit\ndef of_g():\n return G\n"

# What is set up, what the kernel stores, and what changes that from 1 to 2. C is both a global and an argument.
CASES = {
    "namespace": ("C = NS(v=1)", "C.v", "C.v = 2"),
    "nested": ("C = NS(a=[NS(b={'k': NS(v=1)})])", "C.a[0].b['k'].v", "C.a[0].b['k'].v = 2"),
    "replaced part": ("C = NS(a=NS(v=1))", "C.a.v", "C.a = NS(v=2)"),
    "class": ("class C: v = 1", "C.v", "C.v = 2"),
    "base class": ("class B: v = 1\nclass C(B): pass", "C.v", "B.v = 2"),
    "class behind an instance": ("class K: v = 1\nC = K()", "C.v", "K.v = 2"),
    "slots": ("class K: __slots__ = ('v',)\nC = K(); C.v = 1", "C.v", "C.v = 2"),
    "property": ("class K:\n v = property(lambda _: G)\nC = K()", "C.v", "G = 2"),
    "fresh object": ("class K:\n a = property(lambda _: NS(v=G))\nC = K()", "C.a.v", "G = 2"),
    "__getattr__": (
        "class K:\n def __getattr__(s, n): return {'v': G}.get(n, s.__class__)\nC = NS(k=K())",
        "C.k.v",
        "G = 2",
    ),
    "lax __eq__": (
        "class K:\n v = 1\n __eq__ = lambda *_: True\n __hash__ = lambda _: 0\nC = K()",
        "C.v",
        "C = K(); C.v = 2",
    ),
    "fixed repr": ("class K:\n v = 1\n __repr__ = lambda _: 'K'\nC = K()", "C.v", "C = K(); C.v = 2"),
    "no field": ("@dataclass\nclass K: n: int = 0\nC = K(); C.v = 1", "C.v", "C = K(); C.v = 2"),
    "alias": ("C = NS(v=1)", "[each.v for each in (C,)][0]", "C.v = 2"),
    "getattr": ("C = NS()", "getattr(C, 'v', 1)", "C.v = 2"),
    "hasattr": ("class C: pass", "1 + hasattr(C, 'v')", "C.v = 0"),
    "module": ("C = Module('m'); C.v = 1", "C.v", "C.v = 2"),
    "module's __getattr__": ("C = Module('m'); C.__getattr__ = {'v': 1}.get", "C.v", "C.v = 2"),
    "list": ("C = [1]", "C[0]", "C[0] = 2"),
    "dict": ("C = {'a': [1]}", "C.get('a')[0]", "C['a'][0] = 2"),
    "dict's items": ("C = {'a': 1}", "sum([v for _, v in C.items()])", "C['b'] = 1"),
    "set": ("C = NS(s={0})", "1 + (5 in C.s)", "C.s.add(5)"),
    "deque": ("C = collections.deque([1])", "sum([v for v in C])", "C.append(1)"),
    "bytearray": ("C = bytearray(b'a')", "len(C)", "C.append(0)"),
    "spread": ("C = NS(d={'base': 1, 'exp': 1})", "pow(**C.d)", "C.d['base'] = 2"),
    "merged": ("C = collections.OrderedDict(v=1)", "{**C}['v']", "C['v'] = 2"),
    "truth": ("class K:\n __bool__ = lambda _: G == 2\nC = K()", "2 if C else 1", "G = 2"),
    "operator": ("class K:\n __add__ = lambda _, n: G + n\nC = K()", "C + 0", "G = 2"),
    "format": ("class K:\n __str__ = lambda _: str(G)\nC = K()", "int(f'{C}')", "G = 2"),
    "array": ("C = np.ones(2000, int)", "C[1000]", "C[1000] = 2"),
    "array of no axes": ("C = np.array(1)", "C", "C[()] = 2"),
    "array of objects": ("C = np.array([NS(v=1), 0])", "C[0].v", "C[0].v = 2"),
    "constexpr": ("C = tl.constexpr(1)", "C", "C.value = 2"),
    "enum": ("class E(enum.Enum): A = [1]\nC = E.A", "C.value[0]", "E.A.value[0] = 2"),
    "enum as a number": (
        "class E(enum.IntEnum): A = 1; B = 2\nC = NS(e=E.A)",
        "tl.sum(tl.full((C.e,), 1, tl.int32))",
        "C.e = E.B",
    ),
    "member's attribute": ("class E(enum.Enum): A = 1\nC = E.A; C.v = 1", "C.v", "C.v = 2"),
    "member's new attribute": ("class E(enum.Enum): A = 1\ndef C(): return getattr(E.A, 'v', 1)", "C()", "E.A.v = 2"),
    "list's method": ("C = [5]", "C.count(5)", "C.append(5)"),
    "bound list": ("L = [5]; C = L.count", "C(5)", "L.append(5)"),
    "list in a slice": ("C = slice([1], None)", "C.start[0]", "C.start[0] = 2"),
    "memoryview": ("C = memoryview(bytearray([1]))", "C[0]", "C[0] = 2"),
    "read-only memoryview": ("B = bytearray([1]); C = memoryview(B).toreadonly()", "C[0]", "B[0] = 2"),
    "named tuple": ("class P(NamedTuple): a: list\nC = NS(p=P([1]))", "C.p.a[0]", "C.p.a[0] = 2"),
    "method of tiles": (
        "class C(NamedTuple):\n x: object\n def f(s): return s.x + G",
        "C(tl.program_id(0)).f()",
        "G = 2",
    ),
    "function": ("def C(): return G", "C()", "G = 2"),
    "function's argument": ("def f(c): return c.v\nC = NS(v=1)", "f(C)", "C.v = 2"),
    "function's default": ("def C(d=[1]): return d[0]", "C()", "C.__defaults__[0][0] = 2"),
    "function's attribute": ("def C(): return C.v\nC.v = 1", "C()", "C.v = 2"),
    "function's import": ("def C():\n import os\n return int(os.environ['SIZE'])", "C()", "os.environ['SIZE'] = '2'"),
    "function of tiles": ("def C(): return tl.program_id(0) + G", "C()", "G = 2"),
    "opaque function of tiles": (
        "def C(): return tl.program_id(0) + int(os.getenv('SIZE'))",
        "C()",
        "os.environ['SIZE'] = '2'",
    ),
    "aggregate beside something opaque": (
        "@tilec.aggregate\nclass K:\n x: tl.tensor\n def __init__(s, x): s.x = x\n"
        " @tilec.jit\n def get(s):\n  if False: os.environ\n  return s.x + G\nC = (K,)",
        "C[0](tl.program_id(0)).get()",
        "G = 2",
    ),
    "helper's body, as plain Python": (f"{HELPERS}def C(): return tl.program_id(0) + of_g.fn()", "C()", "G = 2"),
    "function's new attribute": ("def C(): return getattr(C, 'v', 1)", "C()", "C.v = 2"),
    "generator": ("def C():\n yield G", "sum([v for v in C()])", "G = 2"),
    "helper in a function": (f"{HELPERS}def C(): return one.v\none.v = 1", "C()", "one.v = 2"),
    "closure": ("def make(v):\n return lambda: v\nC = make(1)", "C()", "C.__closure__[0].cell_contents = 2"),
    "environment": ("C = os.environ", "int(C['SIZE'])", "os.environ['SIZE'] = '2'"),
    "partial": ("C = functools.partial(lambda c: c.v, NS(v=1))", "C()", "C.args[0].v = 2"),
    "bound method": ("class K:\n v = 1\n def f(s): return s.v\nk = K(); C = (k.f,)", "C[0]()", "k.v = 2"),
    "class method": ("class C:\n v = 1\n f = classmethod(lambda c: c.v)", "C.f()", "C.v = 2"),
    "helper in an object": (f"{HELPERS}C = NS(f=one)", "C.f()", "C.f = two"),
    "such a helper's global": (f"{HELPERS}C = NS(f=of_g)", "C.f()", "G = 2"),
    "helper's attribute": (f"{HELPERS}C = one; C.v = 1", "C.v", "C.v = 2"),
    "two ways to one object": ("A = NS(v=1); C = NS(a=A)", "C.a.v * A.v", "C.a = NS(v=1); A.v = 2"),
    "two parts that were one": ("C = NS(a=(n := NS(v=1)), b=n)", "C.a.v * C.b.v", "C.b = NS(v=2)"),
    "shadowed builtin": ("C = 1", "abs(C)", "abs = lambda _: 2"),
}


class Program:
    def __init__(self, name, monkeypatch):
        setup, stored, self._change = CASES[name]
        text = f"G = 1\n{setup}\ndef by_name(out):\n tl.store(out, {stored})\n"
        text += f"def by_argument(out, C: tl.constexpr):\n tl.store(out, {stored})\n"
        monkeypatch.setitem(linecache.cache, "<case>", (len(text), None, text.splitlines(True), "<case>"))
        monkeypatch.setenv("SIZE", "1")
        self.names = {**NAMES, "__name__": "case"}
        exec(compile(text, "<case>", "exec", dont_inherit=True), self.names)
        self.start_afresh()

    def start_afresh(self):
        self.kernels = tilec.jit(self.names["by_name"]), tilec.jit(self.names["by_argument"])

    def change(self):
        exec(self._change, self.names)

    def results(self):
        out = np.zeros(2, np.int32)
        self.kernels[0][(1,)](out)
        self.kernels[1][(1,)](out[1:], self.names["C"])
        return out.tolist()


@pytest.fixture
def frontend_runs(monkeypatch):
    runs, build = [], tilec.frontend.build_module
    monkeypatch.setattr(tilec.frontend, "build_module", lambda *given: runs.append(1) or build(*given))
    return runs


@pytest.mark.parametrize("name", CASES)
def test_a_change_is_noticed_and_nothing_else_is(name, interpreter, cache_dir, monkeypatch, frontend_runs):
    program = Program(name, monkeypatch)
    assert program.results() == program.results() == [1, 1]
    assert len(frontend_runs) == (4 if name == "opaque function of tiles" else 2)
    remarks = program.kernels[0].warmup(np.zeros(2, np.int32)).remarks
    assert any("runs the frontend again" in each for each in remarks) == (name == "opaque function of tiles")
    program.change()
    assert program.results() == [2, 2]
    program.start_afresh()  # As in another process, which has only the disk cache.
    assert program.results() == [2, 2]


@pytest.mark.parametrize("name", ["class", "property", "function", "helper in an object"])
def test_the_warm_path_notices_too(name, fake_gpu, monkeypatch):
    program, out, general = Program(name, monkeypatch), tilec.empty(1, np.int32), []
    launch = Launchable._launch_generally
    monkeypatch.setattr(Launchable, "_launch_generally", lambda *given: general.append(1) or launch(*given))
    for expected in (1, 2):
        for _ in range(3):
            general.clear()
            program.kernels[1][(1,)](out, program.names["C"])
            assert np.asarray(out)[0] == expected
        assert not general
        program.change()


def store_scale(out, settings: tl.constexpr):
    tl.store(out, settings.scale)


class Settings:
    scale = 1


def test_what_was_not_read_and_a_way_back_cost_no_compile(interpreter, frontend_runs):
    kernel, settings, out = tilec.jit(store_scale), Settings(), np.zeros(1, np.int32)
    for step, scale in enumerate((1, 1, 2, 1, 2)):
        settings.step, settings.scale = step, scale
        kernel[(1,)](out, settings)
        assert out[0] == scale
    assert len(frontend_runs) == len(kernel.variants) == 2


def test_equal_objects_share_a_variant(interpreter, frontend_runs):
    kernel, out = tilec.jit(store_scale), np.zeros(1, np.int32)
    first, second = (kernel[(1,)](out, types.SimpleNamespace(scale=1)) for _ in range(2))
    assert len(frontend_runs) == 1 and first is second is kernel[(1,)](out, Settings())


def test_a_function_of_constants_runs_only_while_compiling(interpreter, capsys):
    def halved(n):
        print("called")
        return n // 2

    @tilec.jit
    def kernel(out):
        tl.store(out, halved(8))

    for _ in range(3):
        kernel[(1,)](np.zeros(1, np.int32))
    assert capsys.readouterr().out == "called\n"


def test_a_function_that_is_called_again_sees_the_target(interpreter, monkeypatch, frontend_runs):
    def arch():
        return tl.target_info.current_target().arch + len(sys.argv) * 0

    @tilec.jit
    def kernel(out):
        tl.store(out, arch())

    monkeypatch.setenv("TILEC_TARGET", "sm_80")
    for _ in range(2):
        kernel[(1,)](out := np.zeros(1, np.int32))
    assert out[0] == 80 and len(frontend_runs) == 1


def test_a_read_that_now_fails_is_an_error_at_its_line(interpreter):
    class Owner:
        scale = 1

    kernel, out = tilec.jit(store_scale), np.zeros(1, np.int32)
    kernel[(1,)](out, owner := Owner())
    del Owner.scale
    with pytest.raises(tilec.CompilationError, match=r"test_staleness.py:\d+:\d+: .* no attribute `scale`"):
        kernel[(1,)](out, owner)


def test_a_value_that_holds_itself_has_a_key():
    loop = types.SimpleNamespace(v=1)
    loop.next = loop
    before = constant_key(loop)
    assert before == constant_key(loop)
    loop.v = True
    assert before != constant_key(loop)


def test_what_a_users_pass_reads_counts_too(monkeypatch):
    settings, seen = Settings(), []

    @tilec.tile_pass
    def note_scale(module):
        seen.append(settings.scale)

    monkeypatch.setenv("TILEC_BACKEND", "sim")
    kernel = tilec.jit(store_scale)
    for settings.scale in (1, 1, 2, 2, 1):
        kernel[(1,)](np.zeros(1, np.int32), Settings, pipeline=[note_scale, *tilec.default_pipeline()])
    assert seen == [1, 2]


def test_a_tuning_that_the_first_release_saved_is_found_by_the_same_label():
    keys = (1, 2.0), tl.float16, {"a": 1}, tl.constexpr(3)
    labels = [fingerprint(_as_key(key))[:10] for key in keys]
    assert labels == ["5a23595148", "42c196f13b", "c9bf7dc62d", "4d6dde8edb"]


def test_a_method_of_a_container_that_changed(monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", "interp")
    table, out = {0: 1}, np.zeros(2, np.int32)
    look_up = table.get

    @tilec.jit
    def kernel(out, given: tl.constexpr):
        tl.store(out, look_up(0))
        tl.store(out + 1, given(0))

    for table[0] in (1, 2):
        kernel[(1,)](out, table.__getitem__)
        assert out.tolist() == [table[0]] * 2
