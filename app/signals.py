"""Signal handling for the commands that run until they are stopped."""

import signal
import sys


def exit_on_sigterm() -> None:
    """Raise SystemExit on SIGTERM, so that the catalog closes and checkpoints its WAL."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
