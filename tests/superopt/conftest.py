import pytest


@pytest.fixture(autouse=True)
def interpreter_by_default(monkeypatch):
    monkeypatch.setenv("TILEC_BACKEND", "interp")
