"""Loads a function that the spec names as "file.py:name"."""

import hashlib
import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from hushfed.errors import ModelError, first_line, suggestion

MODULE = "hushfed_user_"  # How the name of each module that is loaded here begins.


def name_of(code: object) -> str:
    """Of a function or a class, or else of the object's class, as a word that a spec can hold."""
    code = getattr(code, "func", code)  # A partial's.
    name = code if isinstance(code, str) else getattr(code, "__name__", type(code).__name__)
    return re.sub(r"\W+", "_", str(name).strip("<>")) or "_"


def own_line(error: BaseException) -> str:
    """Where a user's code raised it, after a comma, since a command shows no traceback."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__", "").startswith(MODULE):
            return f", at line {line} of {Path(frame.f_code.co_filename).name}"
    return ""


@dataclass(frozen=True)
class UserCode:
    """A function's name with its file's source, so that what ran is what gets stored."""

    file: str
    name: str
    source: bytes

    @staticmethod
    def read(reference: str, stored: Path | None = None) -> "UserCode":
        file, _, name = reference.rpartition(":")
        try:
            return UserCode(file, name, (stored or Path(file)).read_bytes())
        except OSError as error:
            raise ModelError(
                f"Cannot read {stored or file}: {error.strerror}. Check the path in the spec."
            ) from None

    def load(self) -> Callable[..., Any]:
        module = ModuleType(f"{MODULE}{hashlib.sha256(self.source).hexdigest()[:16]}")
        module.__file__ = self.file
        sys.modules[module.__name__] = module
        # As for a script, the files beside it can be imported; unlike for one, they hide nothing.
        if (folder := str(Path(self.file).parent)) not in sys.path:
            sys.path.append(folder)
        try:
            exec(compile(self.source, self.file, "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as error:
            raise ModelError(
                f"{self.file} fails to load ({self.fault(error)}). Mend it."
            ) from error
        function: Callable[..., Any] | None = getattr(module, self.name, None)
        if not callable(function):
            known = (name for name, value in vars(module).items() if callable(value))
            hint = suggestion(self.name, known, "functions")
            raise ModelError(f"{self.file} has no function {self.name!r}. {hint}")
        return function

    def fault(self, error: BaseException) -> str:
        """The error with its line in this file, since the user is shown no traceback."""
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == self.file]
        return first_line(error) + (f", at line {lines[-1]}" if lines else "")
