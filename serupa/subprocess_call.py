"""Calls a function in a child process, because torch and faiss must never share one."""

import logging
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from serupa.errors import SerupaError
from serupa.progress import ProgressReporter

log = logging.getLogger("serupa")


def call_in_subprocess(function: str, *arguments: Any, progress: ProgressReporter) -> Any:
    """Call `function`, given as `module:name`, with a progress reporter and then `arguments`.

    Its progress, log records, result and SerupaError or OSError are relayed to this process.
    """
    # Not multiprocessing, which would run the caller's script again. It imports from where this
    # process does; -P adds no working directory to that.
    command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with (
        tempfile.TemporaryFile() as stderr,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=stderr, env=environment) as child,
    ):
        assert child.stdin
        assert child.stdout
        try:
            with child.stdin:
                pickle.dump((function, arguments), child.stdin)
            while child.stdout.peek():  # type: ignore[attr-defined]
                match pickle.load(child.stdout):
                    case "progressed", values:
                        progress(*values)
                    case "logged", record if log.isEnabledFor(record.levelno):
                        log.handle(record)
                    case "returned", result:
                        return result
                    case "raised", error:
                        raise error
            status = child.wait()
        finally:
            child.kill()
        stderr.seek(0)
        raise _make_exit_error(status, stderr.read().decode(errors="replace").strip())


def _make_exit_error(status: int, stderr_text: str) -> SerupaError:
    if status < 0:
        return SerupaError(f"A child process was killed by signal {-status}; check free memory.")
    cause = stderr_text.rpartition("\n")[2] or f"exit status {status}"
    error = SerupaError(f"A child process failed ({cause}).")
    error.add_note(stderr_text)
    return error


class _RelayHandler(logging.Handler):
    """Sends each record to the parent unformatted, so that its messages keep their references."""

    def __init__(self, send: Callable[[logging.LogRecord], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        record.exc_info = None  # A traceback can't be pickled.
        self._send(record)


def _serve_call() -> None:
    """Run in the child: read one call from standard input, and report on standard output."""
    # Libraries print, so the messages get a descriptor of their own.
    messages = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def send(message_type: str, value: Any) -> None:
        messages.write(pickle.dumps((message_type, value)))
        messages.flush()

    log.addHandler(_RelayHandler(lambda record: send("logged", record)))
    log.setLevel(logging.INFO)
    function, arguments = pickle.load(sys.stdin.buffer)
    try:
        send(
            "returned",
            resolve_name(function)(lambda *values: send("progressed", values), *arguments),
        )
    except (SerupaError, OSError) as error:
        send("raised", error)


if __name__ == "__main__":
    _serve_call()
