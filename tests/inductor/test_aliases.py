"""Arguments of a user's kernel that share memory, or do not, behave in a graph as in eager mode."""

import contextlib

import pytest
import torch

import tilec
import tilec.inductor
import tilec.language as tl


@tilec.jit
def write_then_read(written, read, out):
    i = tl.arange(0, 4)
    tl.store(written + i, tl.load(written + i) + 3)
    tl.store(out + i, tl.load(read + i))


PAIRS = {
    "a view and its base": lambda z: (z.view(-1), z),
    "a base and its view": lambda z: (z, z[0, 2:]),
    "two slices": lambda z: (z[1, 1:], z.view(-1)[7:]),
    "detached": lambda z: (z[1], z.detach().view(-1)[6:]),
    "another type": lambda z: (z[0], z.view(torch.int16)[0, 1:]),
    "written as another type": lambda z: (z.view(torch.int32), z),
    "detached apart": lambda z: (z[0].detach(), z[1].detach()),
    "a copy": lambda z: (z.clone(), z),
    "a copy that is read": lambda z: (z, z.clone()),
}


def launching(pair):
    def function(x):
        z, out = x + 1, torch.empty(4)
        write_then_read[(1,)](*pair(z), out)
        return out, z * 1

    torch.compiler.reset()
    return function


@pytest.mark.parametrize("name", PAIRS)
def test_a_write_is_seen_as_in_eager_mode(name):
    function, x = launching(PAIRS[name]), torch.arange(16.0).view(2, 8)
    with torch.inference_mode() if name == "two slices" else contextlib.nullcontext():
        compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=name == "another type")
        torch.testing.assert_close(compiled(x), function(x), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        (lambda z: (z[:6].detach(), z[2:].detach()), "cannot keep them so"),
        (lambda z: (z.clone(), z._neg_view()), "resolve_neg"),
    ],
)
def test_what_a_graph_would_get_wrong_is_refused(pair, message):
    with pytest.raises(Exception, match=message):
        torch.compile(launching(pair), backend="aot_eager")(torch.ones(8))


def test_a_copy_stays_a_copy_under_inductor():
    def function(x):
        copy, out = x.clone(), torch.empty(4)
        write_then_read[(1,)](x, copy, out)
        return out

    assert (
        torch.compile(function, backend="tilec", options={"fx_graph_cache": False})(torch.ones(4)).tolist() == [1] * 4
    )
