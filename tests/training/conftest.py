import pytest

from tests.resuming import RECIPE


@pytest.fixture(scope="module")
def recipe(smooth_folder, data_folder):
    return ["--model_name_or_path", smooth_folder, "--data_path", data_folder, *RECIPE]
