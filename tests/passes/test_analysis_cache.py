"""What analyses remember from one pass to the next never changes the code."""

import pytest

from tests.passes.test_edited_pipelines import LAUNCHES
from tilec import dtypes
from tilec.backend import pass_manager
from tilec.ir import cache


@pytest.mark.parametrize("launch", LAUNCHES)
def test_a_compile_with_no_cache_gives_the_same_code(launch, monkeypatch):
    kernel, grid, parameters, options = LAUNCHES[launch]
    arguments = [each if isinstance(each, int) else dtypes.from_numpy(each) for each in parameters]
    compiled = kernel.warmup(*arguments, grid=grid, **options)
    lowered = compiled.asm["nvvm"]
    monkeypatch.setattr(pass_manager, "caching", lambda is_on=True: cache.caching(False))
    assert compiled.rebuilt(compiled.options, "nvvm").asm["nvvm"] == lowered


def test_a_pass_that_edits_nothing_keeps_what_is_known(monkeypatch):
    monkeypatch.setattr(pass_manager, "verify_own_work", (verified := []).append)
    kernel, grid, parameters, options = LAUNCHES["rows"]
    arguments = [each if isinstance(each, int) else dtypes.from_numpy(each) for each in parameters]
    compiled = kernel.warmup(*arguments, grid=grid, **options)
    verified.clear()
    assert compiled.rebuilt(compiled.options, "nvvm").asm["nvvm"]
    assert 0 < len(verified) < len(pass_manager.default_pipeline()) / 2
