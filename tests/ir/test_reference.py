import numpy as np

from tilec.emulator.interpreter import interpret
from tilec.emulator.memory import GlobalMemory
from tilec.ir.declare import DECLARATIONS
from tilec.ir.reference import EXAMPLE, PAGE, render


def test_the_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == render(), "run `python -m tilec.ir.reference`"


def test_every_op_has_a_section_and_a_summary():
    page = render()
    own = {name: op for name, op in DECLARATIONS.items() if op.__module__.startswith("tilec.")}
    assert [name for name, op in own.items() if f"### `{name}`" not in page or not op.__doc__] == []


def test_the_example_does_what_the_page_says():
    out = np.zeros(8, np.int32)
    memory = GlobalMemory({"out": out})
    interpret(EXAMPLE, (1, 1, 1), [memory.address("out")], memory)
    assert out.tolist() == list(range(8))
