import os
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def environment_is_restored():
    """The code under test puts routes into effect through the environment."""
    with mock.patch.dict(os.environ):
        os.environ.pop("DISABLE_ADDMM_CUDA_LT", None)
        yield
