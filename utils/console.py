"""The log, and how a run ends when it fails."""

import io
import logging
import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from tqdm import tqdm

from utils.errors import Stopped, UserError
from utils.machine.diagnosis import explain_cuda_error
from utils.machine.ranks import Ranks

_WAIT_FOR_FIRST_RANK_SECONDS = 5
# Set by step1_sft.train, which raises the message that it finds in this file.
_ERROR_FILE_VARIABLE = "STEP1_SFT_ERROR_FILE"
_LOST_RANK = re.compile(r"Connection (closed|reset) by peer|remote process exited|gloo.*Broken pipe")


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stdout)
        sys.stdout.flush()


def start_log(ranks: Ranks) -> logging.Logger:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # data and models write what a terminal cannot
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    log = logging.getLogger("utils")
    log.handlers, log.propagate = [_AboveTheBar()], False
    log.setLevel(logging.INFO if ranks.is_first else logging.WARNING)
    return log


def end_process(code: int, ranks: Ranks) -> NoReturn:
    if ranks.world_size > 1:
        # In Python's own shutdown, the collectives' threads can wait for other ranks, or abort the process.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)
    sys.exit(code)


def _let_first_rank_speak(ranks: Ranks) -> None:
    if ranks.local_rank:
        # Ranks usually fail alike. The launcher then ends this one, and the message appears once.
        time.sleep(_WAIT_FOR_FIRST_RANK_SECONDS)


def _fail(message: str, code: int, ranks: Ranks) -> NoReturn:
    _let_first_rank_speak(ranks)
    print(message, file=sys.stderr, flush=True)
    end_process(code, ranks)


def _refuse(error: UserError, ranks: Ranks) -> NoReturn:
    if path := os.environ.get(_ERROR_FILE_VARIABLE):
        _let_first_rank_speak(ranks)
        with suppress(OSError):
            Path(path).write_text(str(error), "utf-8", "backslashreplace")
            end_process(1, ranks)
    _fail(f"Error: {error}", 1, ranks)


def run_and_explain(run: Callable[[Ranks], None]) -> None:
    """What the user can put right ends in a few lines. Anything else is our bug, and keeps its traceback."""
    ranks = Ranks()
    try:
        ranks = Ranks.from_environment()
        run(ranks)
    except KeyboardInterrupt:
        _fail("Interrupted.", 130, ranks)
    except Stopped as stopped:
        _fail(str(stopped), stopped.exit_code, ranks)
    except Exception as error:
        if ranks.world_size > 1 and isinstance(error, RuntimeError) and _LOST_RANK.search(str(error)):
            cure = (
                "Its own output has the cause. Run the same command again to resume from the last checkpoint."
            )
            _fail(f"Error: Rank {ranks.rank} lost its connection to another rank.\n{cure}", 1, ranks)
        explained = error if isinstance(error, UserError) else explain_cuda_error(error)
        if explained is None:
            raise
        _refuse(explained, ranks)
    if ranks.world_size > 1:
        end_process(0, ranks)
