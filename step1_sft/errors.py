"""What `train` raises."""


class UserError(Exception):
    """Something that the caller can put right. The message says what is wrong and what to do."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows these lines in place of a traceback."""
        return f"{type(self).__name__}: {self}".splitlines()


class RunFailed(RuntimeError):
    """The run crashed, or was ended from outside. The message has its last lines of output."""
