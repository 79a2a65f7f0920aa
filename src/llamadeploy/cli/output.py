"""Results go to stdout and all else to stderr. Text from logs and models stays text."""

import errno
import io
import json
import logging
import os
import re
import select
import stat
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime

import typer

from llamadeploy.errors import Failure
from llamadeploy.report import Reporter, human_size

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
# Controls, marks that reorder a line, and surrogates, which would go out as raw bytes.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """Escape whatever a terminal would obey."""
    return _CONTROL.sub(_escaped, _COLOUR_CODE.sub("", text))


def _escaped(found: re.Match[str]) -> str:
    code = ord(found[0])
    return f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}"


def _one_line(text: str) -> str:
    return plain(re.sub(r"[\t\n]+", " ", text))


def result(text: str) -> None:
    typer.echo(plain(text), sys.stdout)  # left to choose, typer writes UTF-8 to an ASCII stream


def verbatim(text: str) -> None:
    """Print text for a file or a shell: exact, and UTF-8 whatever the locale."""
    if sys.stdout.isatty():
        result(text.removesuffix("\n"))
    else:
        typer.echo(text.encode(errors="surrogateescape"), nl=False)


def json_result(values: Mapping[str, object]) -> None:
    typer.echo(json.dumps({"ok": True, **values}, indent=2, default=str))


def table(rows: Sequence[Sequence[str]]) -> None:
    rows = [[_one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        result("  ".join(map(str.ljust, row, widths)).rstrip())


@contextmanager
def delivered() -> Iterator[None]:
    """Fail unless stdout has taken what the block prints, which must not go unseen."""
    try:
        if sys.stdout is None:
            raise OSError(errno.EBADF, "It is closed")
        yield
        sys.stdout.flush()
        if stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode):
            os.fsync(sys.stdout.fileno())  # some file systems report a full disk only now
    except OSError as error:
        _give_up_stdout()
        message = f"Could not write to stdout: {error.strerror}. Nothing was changed."
        raise Failure("file-error", message, "Send the output somewhere else.") from error


def require_writable() -> None:
    """Fail now, where it is already plain that stdout will take nothing."""
    with delivered():
        os.write(sys.stdout.fileno(), b"")
        reader = select.poll()
        reader.register(sys.stdout, select.POLLERR)
        if reader.poll(0):
            raise OSError(errno.EPIPE, "Nothing reads it")


def _give_up_stdout() -> None:
    """Or what it still holds would fail again at exit, with a traceback."""
    if sys.stdout is not None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def when(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def confirm(question: str, *, default: bool) -> bool:
    """Ask a question. With no terminal there is nobody to ask, and `default` holds."""
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        return default
    try:
        return typer.confirm(plain(question), default=default, err=True)
    except typer.Abort:
        raise KeyboardInterrupt from None


def failure(error: Failure, *, as_json: bool) -> None:
    _say(f"error [{error.cause}]: ", error.message, "red")
    for line in error.evidence:
        _say("  | ", line)
    _say("fix: ", error.fix, "cyan")
    details = error.details
    if "log" in details:
        _say("log: ", str(details["log"]))
    if details.get("restored"):
        _say("", f"{details['restored']} is serving, as before.")
    if "restore_error" in details:
        _say("error: ", f"What served before did not come back: {details['restore_error']}", "red")
    if as_json:
        json_failure(error)
    try:
        typer.echo(nl=False)  # flushes
    except OSError:
        _give_up_stdout()


def json_failure(error: Failure) -> None:
    facts = {"cause": error.cause, "message": error.message, "fix": error.fix}
    with suppress(OSError):
        json_result({"ok": False, **facts, "evidence": error.evidence, **error.details})


def guard_logging() -> None:
    """Make all that is printed safe for this terminal. Call it once, before any output."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for letters that the locale lacks

    # Libraries print too: the Hub's client logs whatever warning a server sends it.
    class Plain(logging.LogRecord):
        def getMessage(self) -> str:
            return plain(super().getMessage())

    logging.setLogRecordFactory(Plain)


def _say(label: str, text: str, colour: str | None = None) -> None:
    label = plain(label)  # a cause's name may come from a box, or from a pod's log
    if colour and not os.environ.get("NO_COLOR"):
        label = typer.style(label, fg=colour, bold=True)
    with suppress(OSError):  # a terminal that has gone away must not stop a rollback
        typer.echo(label + plain(text), err=True)


class _Terminal(Reporter):
    def step(self, text: str) -> None:
        _say("- ", text, "green")

    def warn(self, text: str) -> None:
        _say("warning: ", text, "yellow")

    def output(self, line: str) -> None:
        _say("  ", line)

    @contextmanager
    def transfer(self, name: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
        if total < 1 << 20:
            yield lambda count: None
            return
        if not sys.stderr.isatty():
            self.step(f"{name} ({human_size(total - done)})")
            yield lambda count: None
            return
        from llamadeploy.cli.bars import bar

        with bar(_one_line(name), total, done, of_bytes=True) as update:
            yield lambda count: update(advance=count)

    @contextmanager
    def progress(self, name: str) -> Iterator[Callable[[float], None]]:
        if sys.stderr.isatty():
            from llamadeploy.cli.bars import bar

            with bar(_one_line(name), 1, 0, of_bytes=False) as update:
                yield lambda share: update(completed=share)
            return
        said = 0

        def in_tenths(share: float) -> None:
            nonlocal said
            if int(share * 10) > said:
                said = int(share * 10)
                self.step(f"{name}: {said * 10}%")

        yield in_tenths


reporter = _Terminal()
