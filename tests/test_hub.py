import socket

import pytest
from huggingface_hub import close_session, constants
from transformers import AutoModelForCausalLM
from transformers.utils import hub as transformers_hub

from tests.hub_mock import self_signed, serve_hub
from utils.errors import UserError
from utils.model.configuration import load_config, position_limit
from utils.model.load_failures import explain_loading
from utils.settings import Settings


@pytest.fixture
def point_at(monkeypatch, tmp_path):
    """What HF_ENDPOINT does at import, for libraries that are imported already."""

    def point(endpoint):
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(transformers_hub, "_hf_api", None, raising=False)
        close_session()

    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    yield point
    close_session()


@pytest.fixture
def closed_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound


def load(name):
    return load_config(Settings(model_name_or_path=name))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("org/gated", "gated repository.*\nAccept its terms"),
        ("org/missing", "neither a folder here nor a repository.*\nCheck the spelling"),
        ("org/adapter", "no config.json"),
        ("org/forbidden", "HTTP 403.*\nThe token"),
        ("org/overloaded", "HTTP 503.*\nTry again"),
    ],
)
def test_a_refusal_is_named(point_at, name, message):
    with serve_hub() as endpoint:
        point_at(endpoint)
        with pytest.raises(UserError, match=message):
            load(name)


def test_a_refusal_that_comes_only_with_the_weights_is_named_too(point_at):
    with serve_hub() as endpoint:
        point_at(endpoint)
        config = load("org/sound")
        with pytest.raises(UserError, match="gated repository"), explain_loading("org/gated"):
            AutoModelForCausalLM.from_pretrained("org/gated", config=config)


def test_a_tls_failure_is_named(point_at, tmp_path):
    with serve_hub(self_signed(tmp_path)) as endpoint:
        point_at(endpoint)
        with pytest.raises(UserError, match=r"TLS.*CERTIFICATE_VERIFY_FAILED.*\n.*SSL_CERT_FILE"):
            load("org/sound")


def test_an_unreachable_hub_is_named_without_its_password(point_at, closed_port):
    point_at(f"http://me:secret@127.0.0.1:{closed_port.getsockname()[1]}")
    with pytest.raises(UserError, match="cannot be reached") as raised:
        load("org/sound")
    assert "secret" not in str(raised.value)


def test_a_hub_that_never_answers_is_given_up_on(point_at, closed_port, monkeypatch):
    closed_port.listen()
    point_at(f"http://127.0.0.1:{closed_port.getsockname()[1]}")
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    with pytest.raises(UserError, match="cannot be reached: no answer"):
        load("org/sound")


def test_a_cached_model_needs_no_hub(point_at, closed_port, caplog):
    with serve_hub() as endpoint:
        point_at(endpoint)
        assert position_limit(load("org/sound")) == 77
    point_at(f"http://127.0.0.1:{closed_port.getsockname()[1]}")
    assert position_limit(load("org/sound")) == 77
    assert constants.HF_HUB_OFFLINE and "cache alone" in caplog.text
    with pytest.raises(UserError, match="this run is offline"):
        load("org/other")
