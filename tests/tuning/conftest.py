from tests.runtime.conftest import fake_gpu, interpreter  # noqa: F401
