import copy

import pytest

from tests.data.made_up import make_tokenizer
from utils.data.prepare import prepare_data
from utils.settings.command_line import parse_settings


@pytest.fixture(scope="session")
def _made_tokenizer():
    return make_tokenizer()


@pytest.fixture
def tokenizer(_made_tokenizer):
    return copy.deepcopy(_made_tokenizer)


@pytest.fixture
def prepare(tmp_path, tokenizer):
    """prepare_data, from a path and more of a command line."""

    def run(path, *flags, tokenizer=tokenizer, position_limit=None):
        arguments = [
            "--model_name_or_path",
            "unused",
            "--data_output_path",
            tmp_path / "cache",
            "--data_path",
        ]
        settings = parse_settings([str(argument) for argument in (*arguments, path, *flags)])
        return prepare_data(settings, tokenizer, position_limit)

    return run
