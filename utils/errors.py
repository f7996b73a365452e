"""The one exception type for problems that the user can put right."""


class UserError(Exception):
    """What is wrong and what to do about it, shown as a few lines with no traceback."""

    def __init__(self, problem: str, cure: str = "") -> None:
        super().__init__(f"{problem}\n{cure}" if cure else problem)
