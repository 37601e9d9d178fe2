"""The catalog's Alembic migrations."""

import threading
from pathlib import Path

from sqlalchemy import Connection

REVISIONS = ("0001", "0002", "0003")
"""The revision ids, oldest first. Listed here so that opening a current catalog skips Alembic."""

# Alembic keeps its connection in global state, so it isn't thread-safe.
_upgrade_lock = threading.Lock()


def upgrade(connection: Connection) -> None:
    """Run every pending migration in the transaction of `connection`."""
    from alembic import command, config

    alembic_config = config.Config(attributes={"connection": connection})
    alembic_config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    with _upgrade_lock:
        command.upgrade(alembic_config, "head")
