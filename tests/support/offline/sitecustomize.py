"""On every tested command's PYTHONPATH: ends it before it reaches beyond what the test set up."""

import os
import sys

ALLOWED = os.environ.get("VDM_TEST_ALLOWED_HOST")


def refuse_network(event, args):
    if event in ("socket.connect", "socket.getaddrinfo"):
        if event == "socket.connect" and not isinstance(args[1], tuple):
            return  # a Unix socket, such as that to wandb's own process
        host = args[1][0] if event == "socket.connect" else args[0]
        if host != ALLOWED:
            print(f"the command tried to reach {host}", file=sys.stderr, flush=True)
            os._exit(99)


sys.addaudithook(refuse_network)
