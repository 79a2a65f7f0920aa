"""The failures that users see. Each names its cause and its fix."""

import errno
from collections.abc import Sequence
from difflib import get_close_matches

# Set by a llamadeploy that runs another and will report its failure, which is then only JSON.
CALLER_REPORTS = "LLAMADEPLOY_CALLER_REPORTS"


class Failure(Exception):
    """Something went wrong, and we know what."""

    exit_code = 1

    def __init__(self, cause: str, message: str, fix: str, evidence: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.cause = cause
        self.message = message
        self.fix = fix
        self.evidence = tuple(evidence)
        # Facts added on the way up, such as the kept log and what serves now.
        self.details: dict[str, object] = {}

    def __reduce__(self) -> tuple[object, ...]:
        # Not by calling the class, as subclasses take other arguments.
        return _rebuild, (type(self), *self.args), self.__dict__

    @property
    def in_words(self) -> str:
        return f"{self.message} {self.fix}"


class InvalidInput(Failure):
    """The command line, a profile or the config file is wrong."""

    exit_code = 2


class Interrupted(Failure):
    """Ctrl-C, or a signal that means the same."""

    exit_code = 130

    def __init__(self, fix: str = "Run the same command again to go on.") -> None:
        super().__init__("interrupted", "Interrupted.", fix)


def _rebuild(kind: type[Failure], *args: object) -> Failure:
    return kind.__new__(kind, *args)


def as_failure(error: BaseException) -> Failure:
    """Whatever was raised, as something with a cause and a fix."""
    if isinstance(error, Failure):
        return error
    if isinstance(error, KeyboardInterrupt):
        return Interrupted()
    if isinstance(error, OSError) and error.errno:
        message = f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
        no_scratch = "No usable temporary directory" in message  # tempfile's word for a full disk
        if error.errno in (errno.ENOSPC, errno.EDQUOT) or no_scratch:
            return Failure("disk-full", message, "Free some space; `llamadeploy prune` may help.")
        return Failure("file-error", message, "Check the path, its owner and its mode.")
    if isinstance(error, UnicodeEncodeError) and error.encoding != "utf-8":
        message = f"{error.object!r:.200} can't be written in {error.encoding}."
        return Failure("file-error", message, "Use a UTF-8 locale: export LC_ALL=C.UTF-8")
    fix = "This is a bug in llamadeploy. Run it with LLAMADEPLOY_DEBUG=1, and report the traceback."
    return Failure("internal-error", f"{type(error).__name__}: {error}", fix)


def suggest(word: str, choices: Sequence[str], otherwise: str) -> str:
    """A fix for a name that is probably a typo."""
    close = get_close_matches(word, choices, n=1)
    return f"Did you mean `{close[0]}`? {otherwise}" if close else otherwise
