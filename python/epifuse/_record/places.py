"""Places in the user's code, and errors that point at them."""

from __future__ import annotations

import itertools
import linecache
import re
from collections.abc import Sequence
from types import CodeType
from typing import NamedTuple

from epifuse._errors import Error, ProgramError

_REPORT = re.compile(r"line (\d+), column \d+: (.*)\n.*\n.*\n?((?s:.*))")


class Place(NamedTuple):
    code: CodeType
    line: int
    instruction: int = -1
    """In bytes, as a frame's `f_lasti` is."""

    def error(self, reason: str, remedy: str = "", kind: type[Error] = ProgramError) -> Error:
        """In the form of the core's errors."""
        quote = linecache.getline(self.code.co_filename, self.line).rstrip().replace("\t", " ")
        column = self._column(quote, reason)
        message = f"{self.code.co_filename}: line {self.line}, column {column}: {reason}\n  {quote}\n  {'^':>{column}}"
        message += f"\n{remedy}" if remedy else ""
        return ProgramError(message, self.line, column) if kind is ProgramError else kind(message)

    def _column(self, quote: str, reason: str) -> int:
        """That of the expression, or of the name in it that the reason starts with."""
        start = len(quote) - len(quote.lstrip())
        if self.instruction >= 0 and hasattr(self.code, "co_positions"):  # from Python 3.11 on
            line, _, offset, _ = next(itertools.islice(self.code.co_positions(), self.instruction // 2, None))
            if line == self.line and offset is not None:
                start = len(quote.encode()[:offset].decode(errors="ignore")) if quote else offset
        name = re.match(r"'(\w+)'", reason)
        found = name and re.compile(rf"\b{name[1]}\b").search(quote, start)
        return (found.start() if found else start) + 1


def line_of(error: Error) -> int | None:
    """The line of program text that an error of the core quotes."""
    report = _REPORT.match(str(error))
    return int(report[1]) if report else None


def moved(error: Error, places: Sequence[Place]) -> Error:
    """The core's error, pointing into the user's code. `places` has one for each line of the text."""
    report = _REPORT.match(str(error))
    if not report:
        return error

    def place(number: str) -> Place:
        return places[min(int(number), len(places)) - 1]

    reason, remedy = (re.sub(r"(?<=\bline )\d+", lambda n: str(place(n[0]).line), part) for part in report.group(2, 3))
    return place(report[1]).error(reason, remedy, type(error))
