"""The other tests trust the simulator to notice a bad lowering. These spoil a good one, and see that it does."""

import re

import numpy as np
import pytest

import tilec
import tilec.language as tl
from tests.end_to_end.support import product, small_integers
from tilec.emulator.memory import GlobalMemory
from tilec.emulator.simulator import simulate
from tilec.errors import KernelFault


@tilec.jit
def matmul(a, b, c):
    i, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    for k in range(0, 320, 64):
        x = tl.load(a + i[:, None] * 320 + k + i[None, :])
        total = tl.dot(x, tl.load(b + (k + i[:, None]) * 64 + i[None, :]), total)
    tl.store(c + i[:, None] * 64 + i[None, :], total)


@pytest.fixture
def is_right(monkeypatch, rng):
    """Whether the product is right once `change` has edited the lowered module. The module as it was must be."""

    def run(target, change, tma=False):
        monkeypatch.setenv("TILEC_BACKEND", "sim")
        monkeypatch.setenv("TILEC_TARGET", target)
        a, b = small_integers(rng, (64, 320), np.float16), small_integers(rng, (320, 64), np.float16)
        c = np.zeros((64, 64), np.float32)
        compiled = matmul[(1,)](a, b, c, tma=tma, warp_specialize=tma, persistent=False)
        assert np.array_equal(c, product(a, b))
        changed, plan = change(compiled.asm["nvvm"]), compiled.plan
        assert changed != compiled.asm["nvvm"]
        c[:] = 0
        parameters = [array.ctypes.data for array in (a, b, c)]
        parameters += plan.extra_parameters(parameters, (1, 1, 1))
        simulate(changed, (1, 1, 1), parameters, GlobalMemory({"a": a, "b": b, "c": c}), shared_bytes=plan.shared_bytes)
        return np.array_equal(c, product(a, b))

    return run


def without(op):
    return lambda text: re.sub(rf"(?m)^ *{re.escape(op)}\b.*\n", "", text)


def without_waits_for_tma(text):
    return re.sub(r"(?m)^.*mbarrier\.try_wait.*\n", "", text)


def without_wgmma_waits(text):
    return re.sub(r"wgmma\.wait_group\.sync\.aligned \d+;", "", without("nvvm.wgmma.wait.group.sync.aligned")(text))


@pytest.mark.parametrize(
    ("target", "change", "tma", "report"),
    [
        pytest.param("sm_80", without("nvvm.barrier0"), False, "race|nothing wrote", id="barrier"),
        pytest.param("sm_80", without("nvvm.cp.async.wait.group"), False, "race|nothing wrote", id="cp.async wait"),
        pytest.param("sm_90a", without("nvvm.fence.proxy"), False, "fence", id="proxy fence"),
        pytest.param("sm_90a", without_wgmma_waits, False, "race|wait", id="wgmma wait"),
        pytest.param("sm_90a", without_waits_for_tma, True, "race|wrote|mbarrier", id="mbarrier wait"),
    ],
)
def test_a_missing_synchronisation_is_reported_at_the_kernels_line(is_right, target, change, tma, report):
    with pytest.raises(KernelFault, match=f"(?i){report}") as caught:
        is_right(target, change, tma)
    assert caught.value.location.file == __file__


def test_descriptors_with_the_wrong_swizzle_are_caught(is_right):
    def narrow_the_swizzle(text):
        """The top two bits of a descriptor go from 1, for 128 bytes, to 2, for 64."""

        def changed(match):
            number = int(match[1])
            return f"constant {number + 2**62 - 2**64} : i64" if number >> 62 == 1 else match[0]

        return re.sub(r"constant (\d+) : i64", changed, text)

    with pytest.raises(KernelFault, match="race|nothing wrote"):
        is_right("sm_90a", narrow_the_swizzle)


def test_copies_that_do_not_swizzle_give_a_wrong_result(is_right):
    def forget_the_swizzle(text):
        """Bits 7 to 9 of an offset are what moves its chunk."""
        return text.replace(f"constant {0b111 << 7} : i32", "constant 0 : i32")

    assert not is_right("sm_90a", forget_the_swizzle)
