"""`exiting_job.py WAIT STATEMENT`: rank 1 runs the statement, while rank 0 waits or outlives it."""

import atexit
import contextlib
import os
import sys
import threading
import time
from sys import exit as leave  # noqa: F401

from staticgraph import distributed

comm = distributed.create_communicator()
wait, statement = sys.argv[1:]


def exit_in_vain():
    """Ask for failing exits in the ways that do not end the process."""
    with contextlib.suppress(SystemExit):
        sys.exit(1)
    try:
        sys.exit(2)
    except SystemExit as request:
        assert request.code == 2
    thread = threading.Thread(target=sys.exit, args=(3,))
    thread.start()
    thread.join()


if comm.rank == 1:
    atexit.register(lambda: open("gone", "w").close())
    exec(statement)
elif wait == "for ever":
    comm.recv_obj(1)
else:
    while not os.path.exists("gone"):
        time.sleep(0.01)
    time.sleep(1)  # An abort would have come by now.
    print("rank 0 finished")
