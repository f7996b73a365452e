"""The ways in which a run ends early with a few lines, and no traceback; and reading others' errors."""


class UserError(Exception):
    """What is wrong and what to do about it, shown as a few lines with no traceback."""

    def __init__(self, problem: str, cure: str = "") -> None:
        super().__init__(f"{problem}\n{cure}" if cure else problem)


class Stopped(Exception):
    """The run was told to stop, and did so in good order."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number


def error_chain(error: BaseException) -> list[BaseException]:
    """The error, then what led to it. Libraries wrap the telling one in vaguer ones."""
    chain = [error]
    while (earlier := chain[-1].__cause__ or chain[-1].__context__) is not None and earlier not in chain:
        chain.append(earlier)
    return chain


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


class Fp16Overflow(UserError):
    """The model's own forward pass is not finite in fp16, as with Gemma 3."""
