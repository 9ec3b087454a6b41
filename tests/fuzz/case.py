"""A generated kernel with its launch, and the two forms it takes: a function to run, and a script to hand on."""

import dataclasses
import importlib.util
import inspect
import zlib
from dataclasses import dataclass

from tests.fuzz import harness

IMPORTS = "import tilec\nimport tilec.language as tl\n\n\n"


@dataclass(frozen=True)
class Case:
    family: str
    source: str
    """Defines `kernel`, after any helpers."""
    launch: harness.Launch

    def load(self, folder):
        path = folder / f"kernel_{zlib.crc32(self.source.encode()):08x}.py"
        path.write_text(IMPORTS + self.source)
        specification = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(specification)
        specification.loader.exec_module(module)
        return module.kernel

    def script(self, backends, note):
        """A program that needs only tilec. Backends named on its command line replace these."""
        launch = self.launch
        arguments = "".join(f"        {name!r}: {_spelled(given)},\n" for name, given in launch.arguments.items())
        return (
            "".join(f"# {line}".rstrip() + "\n" for line in note.splitlines())
            + f"\n{IMPORTS}{self.source}\n\n{inspect.getsource(harness)}\n\n"
            f"LAUNCH = Launch(\n    grid={launch.grid},\n    target={launch.target!r},\n"
            f"    arguments={{\n{arguments}    }},\n    options={launch.options},\n)\n\n"
            f'if __name__ == "__main__":\n    reproduce(kernel, LAUNCH, {list(backends)})\n'
        )


def _spelled(given):
    if not dataclasses.is_dataclass(given):
        return repr(given)
    fields = [field.name for field in dataclasses.fields(given) if getattr(given, field.name) != field.default]
    return f"{type(given).__name__}({', '.join(f'{name}={getattr(given, name)!r}' for name in fields)})"
