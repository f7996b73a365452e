"""The ways in which a run ends early with a few lines, and no traceback."""


class UserError(Exception):
    """What is wrong and what to do about it, shown as a few lines with no traceback."""

    def __init__(self, problem: str, cure: str = "") -> None:
        super().__init__(f"{problem}\n{cure}" if cure else problem)


class Stopped(Exception):
    """The run was told to stop, and did so in good order."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number
