"""The errors that epifuse raises."""


class Error(Exception):
    """The base of all of epifuse's errors."""

    __module__ = "epifuse"


class ProgramError(Error):
    """The program is wrong, or cannot run as one GEMM pass. The message shows the line, a caret and the remedy.

    `line` and `column` count from 1.
    """

    __module__ = "epifuse"

    def __init__(self, message: str, line: int = 1, column: int = 1) -> None:
        super().__init__(message)
        self.line = line
        self.column = column

    @property
    def remedy(self) -> str:
        """What to write instead, if the message says: all that follows the reason, the quote and the caret."""
        return "\n".join(str(self).split("\n")[3:])


class OperandError(Error):
    """An operand does not fit the program. The message names it, with the shapes and types seen."""

    __module__ = "epifuse"


class DeviceError(Error):
    """The GPU, its driver or a compiler is missing or has failed. The message says what to do."""

    __module__ = "epifuse"
