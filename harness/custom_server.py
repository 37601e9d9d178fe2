"""Runs the `serupa` command with other client timeouts, given as JSON in the first argument."""

import json
import sys
from functools import partial

from serupa.app.api import server
from serupa.app.api.timeouts import ClientTimeouts
from serupa.app.cli.main import main

if __name__ == "__main__":
    server.run_server = partial(
        server.run_server, timeouts=ClientTimeouts(**json.loads(sys.argv.pop(1)))
    )
    main()
