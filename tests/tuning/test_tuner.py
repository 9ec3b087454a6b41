"""The steps that every tuner shares. With no GPU the timer uses the clock."""

import pytest

from tilec import OutOfResources
from tilec.tuning import tuner


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr("tilec.runtime.driver.has_gpu", lambda: False)


def test_a_candidate_that_does_not_fit_is_tried_once_and_the_rest_take_turns():
    log, refusal = [], OutOfResources("too many registers")

    def unfit():
        log.append("x")
        raise refusal

    times, faults = tuner.measure({"a": lambda: log.append("a"), "x": unfit, "b": lambda: log.append("b")}, rounds=2)
    assert (list(times), faults, "".join(log)) == (["a", "b"], {"x": refusal}, "axb" + "ab" + "ab" + "ba")


def test_any_other_error_ends_the_tuning():
    with pytest.raises(ZeroDivisionError):
        tuner.measure({"a": lambda: 1 / 0})


def test_a_users_timer_is_the_only_one_to_run_them():
    assert tuner.measure({"ab": pytest.fail, "c": pytest.fail}, timer=len) == ({"ab": 2, "c": 1}, {})


@pytest.mark.parametrize("tie, winner", [(1, "c"), (1.02, "b"), (1.5, "a")])
def test_the_order_decides_within_the_tie_band(tie, winner):
    assert tuner.fastest({"a": 12, "b": 10.1, "c": 10, "d": 10}, tie) == winner


def test_places_within_kinds():
    assert tuner.places_within_kinds(["a", "bb", "c", "d"], len) == {"a": 0, "bb": 0, "c": 1, "d": 2}
