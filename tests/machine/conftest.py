import os
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def environment_is_restored():
    """The code under test puts routes into effect through the environment."""
    with mock.patch.dict(os.environ):
        for name in ("DISABLE_ADDMM_CUDA_LT", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
            os.environ.pop(name, None)
        yield
