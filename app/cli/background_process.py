"""Runs another `serupa` command in a child process with a low CPU priority."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from serupa.app.cli.output import print_error
from serupa.app.signals import exit_on_sigterm

_TERMINATE_TIMEOUT_SECONDS = 3
_PARENT_POLL_SECONDS = 0.2


@contextmanager
def run_background_command(arguments: list[str]) -> Iterator[None]:
    """Run the command during the block. When either process exits, so does the other."""
    is_stopping = threading.Event()
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, *arguments],
        stdin=subprocess.PIPE,
        stdout=sys.stderr,
        start_new_session=True,  # Ctrl-C is for this process, which then ends the other.
    )

    def terminate_when_child_exits() -> None:
        child.wait()
        if not is_stopping.is_set():
            signal.raise_signal(signal.SIGTERM)

    exit_on_sigterm()
    with child:
        threading.Thread(target=terminate_when_child_exits, daemon=True).start()
        try:
            yield
        finally:
            is_stopping.set()
            if (status := child.returncode) is not None:
                print_error(f"Stopping, since `serupa {arguments[0]}` ended with status {status}.")
                sys.exit(max(status, 1))
            child.terminate()
            with suppress(subprocess.TimeoutExpired):  # Then closing its input ends it at once.
                child.wait(_TERMINATE_TIMEOUT_SECONDS)


def _exit_when_parent_exits() -> None:
    """Poll until standard input closes, which happens even if the parent is killed.

    On Windows, a blocking read would deadlock the loading of OpenBLAS, which queries that handle.
    """
    os.set_blocking(sys.stdin.fileno(), False)
    while True:
        time.sleep(_PARENT_POLL_SECONDS)
        with suppress(BlockingIOError):
            os.read(sys.stdin.fileno(), 1)
            os._exit(0)


if __name__ == "__main__":
    from serupa.app.cli.main import main

    threading.Thread(target=_exit_when_parent_exits, daemon=True).start()
    if hasattr(os, "nice"):
        os.nice(10)
    main()
