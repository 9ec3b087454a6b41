"""One kernel, explained once: a dot, a helper in another file, and text that looks like markup."""

import contextlib
import io
from types import SimpleNamespace

import pytest

from tilec.cli.main import main

HELPERS = """import tilec, tilec.language as tl
SECRET = "not on the page"
@tilec.jit
def soften(x):
    return tl.exp2(x)
"""
SCRIPT = """\ufeffimport numpy as np, tilec, tilec.language as tl
from softening import soften
@tilec.jit
def product(out, a, b, K, MODE: tl.constexpr):
    i = tl.arange(0, 64)  # </div></script><img src=x onerror="document.title='run'"> &amp; \x1b[2J é
    total = tl.zeros((64, 64), tl.float32)
    for k in range(0, K, 64):
        x = tl.load(a + i[:, None] * K + k + i[None, :])
        y = tl.load(b + (k + i[:, None]) * 64 + i[None, :])
        total = tl.dot(x, y, total)
    soft = soften(total)
    tl.store(out + i, tl.sum(soft, 0))
if __name__ == "__main__":
    print("before the launch")
    a = np.ones((64, 128), np.float16)
    product[(1,)](np.empty(64, np.float32), a, a.T.copy(), 128, "<b>[red]", num_stages=2, persistent=False)
    raise SystemExit("after the launch")
""".replace("\n", "\r\n")


@pytest.fixture(scope="session")
def explained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("explain") / 'ü <i> & "q\\'
    folder.mkdir()
    (folder / "softening.py").write_text(HELPERS)
    (script := folder / "[bold]<u>.py").write_bytes(SCRIPT.encode())
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = main(["explain", f"{script}:product", "--html", str(folder / "page.html")])
    assert status == 0, err.getvalue()
    page = (folder / "page.html").read_text(encoding="utf-8")
    return SimpleNamespace(out=out.getvalue(), err=err.getvalue(), page=page, source=SCRIPT.split("\r\n"))
