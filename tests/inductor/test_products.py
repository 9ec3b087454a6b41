"""Each kind of GEMM, each way of scheduling one, and those that stay with Inductor."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch._decomp import get_decompositions
from torch.fx.experimental.proxy_tensor import make_fx

import tilec
from tests.inductor.support import BF16, E4M3, E5M2, FP16, assert_same, calls, integers
from tilec.inductor import gemm_operator, reference, report
from tilec.inductor.graph_pass import GemmPass
from tilec.inductor.plan import Plan
from tilec.inductor.recipe import Schedule, decode
from tilec.inductor.schedules import best_schedules
from tilec.runtime.machine import typical_machine
from tilec.tuning.cost import Tiling


def traced(function, *tensors):
    module = make_fx(function, get_decompositions([torch.ops.aten._to_copy]), tracing_mode="fake")(*tensors)
    GemmPass()(module.graph)
    module.recompile()
    return module


def call_in(module, *tensors):
    """The text of a graph's one call, and its tensors."""
    (call,) = (node for node in module.graph.nodes if node.target is gemm_operator.gemm)
    inputs = dict(zip(module.graph.nodes, tensors))
    return call.args[1], [inputs[node] for node in call.args[0]]


def run_swapped_too(function, *tensors):
    module = traced(function, *tensors)
    assert calls(module.graph) == ["gemm"], str(report())
    text, operands = call_in(module, *tensors)
    recipe, schedule, _ = decode(text)
    result = module(*tensors)
    if recipe.product.grouping in (None, "depth"):
        swapped = Plan(recipe, schedule._replace(is_swapped=not schedule.is_swapped), operands)
        assert_same(swapped(operands)[0], result)
    return result


def powers_of_two(*shape):
    return torch.randint(-1, 2, shape).float().exp2()


@pytest.mark.parametrize(
    "function, shapes, dtype",
    [
        (torch.mm, [(70, 40), (40, 9)], FP16),
        (torch.mm, [(1, 24), (24, 1)], BF16),
        (torch.bmm, [(3, 5, 24), (3, 24, 16)], BF16),
        (torch.addmm, [(16,), (5, 24), (24, 16)], BF16),
        (lambda *x: torch.addmm(*x, alpha=0.5, beta=2), [(5, 1), (5, 24), (24, 16)], FP16),
        (lambda c, a, b, x: torch.baddbmm(c, a, b) * x, [(5, 16), (3, 5, 8), (3, 8, 16), (3, 1, 1)], BF16),
    ],
)
def test_dense_products(function, shapes, dtype):
    tensors = [integers(*shape, dtype=dtype) for shape in shapes]
    assert_same(run_swapped_too(function, *tensors), function(*tensors))


def test_an_fp32_result_is_not_rounded_and_fp8_saturates():
    def model(a, b, x):
        return (y := torch.mm(a, b, out_dtype=torch.float32)), (y * x.float()).to(E4M3)

    a, b, x = integers(8, 32) * 67, integers(32, 8), integers(8, 8, dtype=E5M2)
    exact, (wide, narrow) = a.float() @ b.float(), traced(model, a, b, x)(a, b, x)
    assert_same((wide, narrow.float()), (exact, (exact * x.float()).clamp(-448, 448).to(E4M3).float()))


def test_a_beta_of_zero_ignores_nans():
    bias, a = torch.full((8,), float("nan"), dtype=BF16), integers(8, 8)
    assert_same(traced(lambda bias, a: torch.addmm(bias, a, a, beta=0), bias, a)(bias, a), a @ a)


@pytest.mark.parametrize(
    "a_shape, b_shape, b_type, is_fast",
    [
        ((), (), E5M2, True),
        ((136, 1), (1, 144), E4M3, False),
        ((136, 2), (2, 2), E4M3, False),
        ((136, 2), (2, 144), E4M3, False),
        ((2, 2), (2, 144), E4M3, False),
    ],
    ids=["tensor", "row", "1x128 by 128x128", "1x128 by 1x128", "128x128 by 1x128"],
)
def test_scaled_products(a_shape, b_shape, b_type, is_fast):
    a, b, bias = integers(136, 256, dtype=E4M3), integers(144, 256, dtype=b_type).T, integers(144)
    a_scales, b_scales = powers_of_two(*a_shape), powers_of_two(*b_shape)

    def dequantized(x, scales):
        for axis, extent in enumerate(scales.shape):
            if 1 < extent < x.shape[axis]:
                scales = scales.repeat_interleave(128, axis).narrow(axis, 0, x.shape[axis])
        return x.float() * scales

    def model(*tensors):
        return torch._scaled_mm(*tensors, out_dtype=BF16, use_fast_accum=is_fast).relu()

    want = (dequantized(a, a_scales) @ dequantized(b, b_scales) + bias).to(BF16).relu()
    assert_same(run_swapped_too(model, a, b, a_scales, b_scales, bias), want)


def test_the_functional_scaled_mm():
    def model(a, b, a_scales, b_scales):
        return F.scaled_mm(a, b, a_scales, F.ScalingType.RowWise, b_scales, F.ScalingType.RowWise, output_dtype=BF16)

    tensors = integers(16, 32, dtype=E4M3), integers(16, 32, dtype=E4M3).T, powers_of_two(16, 1), powers_of_two(1, 16)
    want = (tensors[0].float() @ tensors[1].float() * tensors[2] * tensors[3]).to(BF16)
    assert_same(run_swapped_too(model, *tensors), want)


ENDS = [16, 16, 160, 176]


@pytest.mark.parametrize("is_scaled", [False, True], ids=["bf16", "fp8"])
@pytest.mark.parametrize("grouping", ["rows", "columns", "depth", "none"])
def test_grouped_products(grouping, is_scaled):
    a_shape, b_shape, a_scales, b_scales = {
        "rows": ((176, 32), (4, 16, 32), (176,), (4, 16)),
        "columns": ((4, 16, 32), (176, 32), (4, 16), (176,)),
        "depth": ((32, 176), (16, 176), (128,), (64,)),
        "none": ((4, 16, 32), (4, 48, 32), (4, 16), (4, 48)),
    }[grouping]
    a, b = (integers(*shape, dtype=E4M3 if is_scaled else BF16) for shape in (a_shape, b_shape))
    scales = [powers_of_two(*shape) if is_scaled else torch.ones(shape) for shape in (a_scales, b_scales)]
    parts = []
    for group, span in enumerate(itertools.starmap(slice, itertools.pairwise([0, *ENDS]))):
        (x, x_scales), (y, y_scales) = (
            (operand[:, span], of.view(4, -1)[group])
            if grouping == "depth"
            else (operand[at := group if operand.dim() == 3 else span], of[at])
            for operand, of in zip((a, b), scales)
        )
        parts.append(x.float() @ y.float().T * x_scales[:, None] * y_scales)
    want = {"rows": torch.vstack, "columns": torch.hstack}.get(grouping, torch.stack)(parts).to(BF16)
    residual, offsets = integers(*want.shape), [] if grouping == "none" else [torch.tensor(ENDS, dtype=torch.int32)]
    operator = torch._scaled_grouped_mm if is_scaled else torch._grouped_mm
    got = run_swapped_too(lambda x, *rest: operator(*rest) + x, residual, a, b.mT, *scales[: 2 * is_scaled], *offsets)
    assert_same(got, want + residual)


def test_gradients_of_a_grouped_product(rewritten):
    def model(x, experts):
        return torch._grouped_mm(x, experts.mT, offsets).relu()

    tensors, offsets = (integers(176, 16, grad=True), integers(4, 8, 16, grad=True)), torch.tensor(ENDS).int()
    compiled, gradient = (
        rewritten(lambda x, experts, offsets: torch._grouped_mm(x, experts.mT, offsets).relu()),
        integers(176, 8),
    )
    got = torch.autograd.grad(compiled(*tensors, offsets), tensors, gradient)
    assert_same(got, torch.autograd.grad(model(*tensors), tensors, gradient))
    assert (report().taken, report().total) == (3, 3)


def test_rows_past_the_last_group_still_get_their_epilogue():
    def model(a, b, offsets, is_real):
        return torch.where(is_real, torch._grouped_mm(a, b, offsets), 7)

    tensors = integers(200, 16), integers(2, 16, 8), torch.tensor([8, 24]).int(), torch.arange(200)[:, None] < 24
    assert_same(run_swapped_too(model, *tensors), model(*tensors))


def test_wild_offsets_stay_within_the_tensors():
    a, b = integers(32, 16), integers(3, 16, 8)
    module = traced(torch._grouped_mm, a, b, torch.tensor([8, 16, 32]).int())
    assert_same(module(a, b, torch.tensor([-5, 9999, 2**31 - 1]).int()), a @ b[1])


@pytest.mark.parametrize(
    "schedule", [Schedule(Tiling(128, 128, 64, 4, 3)), Schedule(Tiling(64, 16, 64, 4, 3, 2), is_swapped=True)], ids=str
)
def test_lowered_kernels(backend, monkeypatch, schedule):
    def model(bias, a, b, x):
        return (y := torch.addmm(bias, a, b)), y.relu() + x

    tensors = integers(136), integers(24, 192), integers(136, 192).T, integers(24, 136)
    with monkeypatch.context() as patched:
        patched.setenv("TILEC_BACKEND", "interp")
        text, operands = call_in(traced(model, *tensors), *tensors)
    plan = Plan(decode(text)[0], schedule, operands)
    assert_same(outputs := plan(operands), list(model(*tensors)))
    if backend == "sim-sm_90a":
        launch, arguments = next(plan.calls(operands, outputs))
        compiled = launch.kernel.warmup(*arguments, *launch.trailing, planning="given", **launch.keywords)
        assert len(compiled.plan.tensor_maps) == 3  # The loads, and the store of a tile that was joined from pieces.


@pytest.mark.parametrize(
    "batch, M, N, K", [((), 1, 5, 4104), ((), 2, 13, 1024), ((), 7, 1, 2051), ((2,), 1, 6, 1536), ((2,), 9, 2, 2048)]
)
def test_one_or_two_vectors_need_no_tensor_cores(backend, monkeypatch, batch, M, N, K):
    def model(a, b, x):
        return (y := a.bmm(b) if batch else a.mm(b)), y.relu() * x

    tensors = integers(*batch, M, K), integers(*batch, N, K).mT, integers(M, N)
    with monkeypatch.context() as patched:
        patched.setenv("TILEC_BACKEND", "interp")
        text, operands = call_in(traced(model, *tensors), *tensors)
    recipe, machine = decode(text)[0], typical_machine("sm_90a")
    schedules = [schedule for schedule in best_schedules(recipe.product, operands, machine) if schedule.is_vectors]
    assert schedules
    for schedule in schedules:
        assert_same(Plan(recipe, schedule, operands)(operands), list(model(*tensors)))


@pytest.mark.parametrize("a_shape, b_shape", [((), ()), ((2, 1), (1, 16))], ids=["tensor", "row"])
def test_scaled_vectors(a_shape, b_shape):
    a, b = integers(2, 1040, dtype=E4M3), integers(16, 1040, dtype=E4M3).T
    tensors = a, b, powers_of_two(*a_shape), powers_of_two(*b_shape)
    module = traced(lambda *tensors: torch._scaled_mm(*tensors, out_dtype=BF16), *tensors)
    assert decode(call_in(module, *tensors)[0])[1].is_vectors
    assert_same(module(*tensors), (a.float() @ b.float() * tensors[2] * tensors[3]).to(BF16))


@pytest.mark.parametrize("first_rows", [2, 5])
def test_a_dynamic_size_moves_between_vectors_and_tensor_cores(monkeypatch, first_rows):
    def spy(recipe, schedule, tensors):
        used.append(schedule.is_vectors)
        return Plan(recipe, schedule, tensors)

    used, b = [], integers(8, 1024).T
    module = make_fx(torch.mm, tracing_mode="symbolic")(integers(first_rows, 1024), b)
    GemmPass()(module.graph)
    module.recompile()
    monkeypatch.setattr(gemm_operator, "_plans", {})
    monkeypatch.setattr(gemm_operator, "Plan", spy)
    for a in (integers(rows, 1024) for rows in (1, 2, 3, 40)):
        assert_same(module(a, b), a @ b)
    assert used == [True, True, False, False]


@pytest.mark.parametrize(
    "function, tensors, reason",
    [
        (torch.mm, [torch.ones(4, 4)] * 2, "its operands are float32"),
        (torch.mm, [torch.ones(0, 4, dtype=BF16), torch.ones(4, 4, dtype=BF16)], "it is empty"),
        (torch._int_mm, [torch.ones(32, 32, dtype=torch.int8)] * 2, "no kernel for this operator"),
        (lambda a: torch.addmm(a, a, a, alpha=0), [torch.ones(4, 4, dtype=BF16)], "alpha is 0"),
    ],
)
def test_what_is_unsupported_stays(function, tensors, reason):
    assert "gemm" not in calls(traced(function, *tensors).graph)
    ((runner, said),) = ((entry.runner, entry.reason) for entry in report().entries)
    assert runner == "inductor" and reason in said


def test_a_size_that_depends_on_data_stays():
    module = make_fx(lambda a, keep: a[keep] @ a, tracing_mode="symbolic")(integers(8, 8), torch.ones(8, dtype=bool))
    GemmPass()(module.graph)
    assert "mm bfloat16 ?×~8×~8: inductor; a size depends on data" in str(report())


def test_a_cpu_model_is_not_interpreted_unasked(monkeypatch):
    monkeypatch.delenv("TILEC_BACKEND")
    assert calls(traced(torch.mm, integers(8, 8), integers(8, 8)).graph) == ["mm"]
    assert "it is on the cpu" in report().entries[0].reason


@pytest.mark.parametrize("error", [tilec.OutOfResources, tilec.LaunchError, tilec.Error])
def test_a_kernel_that_fails_at_run_time_gives_way_to_aten_and_says_so(monkeypatch, error):
    monkeypatch.setattr(gemm_operator, "_plans", {})

    def model(a, w, gate):
        return (a @ w * gate).clamp(min=-1), a

    def refuse(*_):
        raise error("too many registers")

    tensors = integers(2, 7, 8), integers(8, 24), integers(2, 1, 24)
    module = traced(model, *tensors)
    monkeypatch.setattr(Plan, "__call__", refuse)
    with pytest.warns(RuntimeWarning, match="leaves mm 14×24 to ATen.*too many registers"):
        assert_same(module(*tensors), model(*tensors))
    assert [entry.runner for entry in report().entries] == ["tilec", "aten"]


def test_the_reference_can_take_a_sample_of_rows():
    tensors = integers(9, 8), integers(8, 8), integers(9, 1)
    text, operands = call_in(traced(lambda a, b, x: a @ b - x, *tensors), *tensors)
    want = (tensors[0] @ tensors[1] - tensors[2])[::4].contiguous()
    assert_same(reference.evaluate(decode(text)[0], operands, slice(None, None, 4)), [want])


@pytest.mark.parametrize(
    "text, message", [("[2]", "of format 2"), ("[1, 7]", "not the recipe"), ("{", "not the recipe")]
)
def test_a_foreign_recipe_is_refused(text, message):
    with pytest.raises(tilec.Error, match=message):
        torch.ops.tilec.gemm([integers(8, 8)], text)
