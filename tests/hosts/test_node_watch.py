"""A node's watch over the others, through torch's own store."""

import datetime
import subprocess
import sys
import time

import torch.distributed

from tests.e2e.server import free_port

FOLLOWER = """
import sys, time
from atom_plugin.hosts.nodes import NodeWatch
NodeWatch("127.0.0.1", int(sys.argv[1]), 1, [0, 1], exits=True).start()
print("watching", flush=True)
time.sleep(60)
"""


def test_a_node_that_starts_before_the_first_is_heard_and_ends_with_it():
    port, patience = free_port(), datetime.timedelta(seconds=20)
    command = [sys.executable, "-c", FOLLOWER, str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as follower:
        try:
            assert "watching\n" in follower.stdout
            time.sleep(1)
            store = torch.distributed.TCPStore("127.0.0.1", port, is_master=True, timeout=patience)
            store.wait(["atom/node/1"])
            del store
            assert follower.wait() == 1
        finally:
            follower.kill()
