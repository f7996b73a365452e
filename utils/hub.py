"""Whether the Hugging Face Hub can be reached from this machine, and what its failures mean."""

import logging
import os
import re
import ssl
import threading
from concurrent.futures import Future

from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

from utils.errors import UserError, error_chain

_USE_A_COPY = "or download the model elsewhere and give its folder."
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


def without_credentials(text: str) -> str:
    """URLs can carry a password in front and a signature behind."""
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", re.sub(r"://[^/\s]*@", "://", text))


def _is_unreachable(error: BaseException) -> bool:
    # By name, because the Hub's client is httpx in some versions and httpx2 in others.
    in_transport = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)
    return in_transport or isinstance(error, ConnectionError | TimeoutError | errors.FileMetadataError)


def explain_hub_error(name: str, error: BaseException) -> UserError | None:
    chain = error_chain(error)
    hub = without_credentials(constants.ENDPOINT)

    def find(*kinds: type[BaseException]) -> BaseException | None:
        return next((link for link in chain if isinstance(link, kinds)), None)

    if find(errors.GatedRepoError):
        return UserError(
            f"{name!r} is a gated repository, and this machine has no access to it.",
            f"Accept its terms at {hub}/{name}, then {_LOG_IN}.",
        )
    if find(errors.RepositoryNotFoundError):
        return UserError(
            f"{name!r} is neither a folder here nor a repository that {hub} shows to you.",
            f"Check the spelling. If it is private, {_LOG_IN}.",
        )
    if constants.HF_HUB_OFFLINE and find(errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError):
        return UserError(
            f"{name!r} is neither a folder here nor complete in the cache, and this run is offline.",
            f"Check the spelling. Run with the Hub in reach and HF_HUB_OFFLINE unset, {_USE_A_COPY}",
        )
    if tls := find(ssl.SSLError):
        return UserError(
            f"The TLS connection to {hub} failed while fetching {name!r}: {tls}",
            "Behind a proxy that inspects traffic, set SSL_CERT_FILE to a file with its certificate. "
            f"Otherwise check the clock and HTTPS_PROXY, {_USE_A_COPY}",
        )
    if isinstance(refusal := find(errors.HfHubHTTPError), errors.HfHubHTTPError):
        status = refusal.response.status_code
        if status in (401, 403):
            return UserError(
                f"{hub} refused access to {name!r} (HTTP {status}).",
                f"The token may be expired or too narrow: {_LOG_IN}.",
            )
        if status != 404:
            return UserError(
                f"{hub} answered HTTP {status} for {name!r}.", f"Try again in a while, {_USE_A_COPY}"
            )
    if broken := next((link for link in chain if _is_unreachable(link)), None):
        return UserError(
            f"{name!r} is not a folder here, and {hub} cannot be reached: {without_credentials(str(broken))}",
            f"Check the path, the network and HTTPS_PROXY, set HF_ENDPOINT to a mirror, {_USE_A_COPY}",
        )
    return None


def hub_failure(name: str, file: str) -> Exception | None:
    """Ask for a file once. The library's timeout is per address and leaves out DNS, so we keep our own."""
    outcome: Future[Exception | None] = Future()

    def ask() -> None:
        try:
            get_hf_file_metadata(hf_hub_url(name, file))
        except Exception as error:
            outcome.set_result(error)
        else:
            outcome.set_result(None)

    threading.Thread(target=ask, daemon=True).start()
    try:
        return outcome.result(constants.HF_HUB_ETAG_TIMEOUT)
    except TimeoutError:
        return TimeoutError(f"no answer in {constants.HF_HUB_ETAG_TIMEOUT} seconds (HF_HUB_ETAG_TIMEOUT)")


def require_hub_file(name: str, file: str) -> None:
    """Raise the Hub's error after one attempt, where a download would retry for minutes."""
    failure = hub_failure(name, file)
    if failure is None:
        return
    if not isinstance(try_to_load_from_cache(name, file), str):
        raise failure
    if _is_unreachable(failure) and not constants.HF_HUB_OFFLINE:
        logging.getLogger(__name__).warning("The Hub cannot be reached, so this run uses the cache alone.")
        # Otherwise every further file waits for the network again.
        constants.HF_HUB_OFFLINE = True
        os.environ["HF_HUB_OFFLINE"] = "1"
