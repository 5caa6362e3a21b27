"""Networks of the tests' own, in namespaces. Where the machine forbids those, it is loopback."""

import contextlib
import ctypes
import os
import subprocess
from dataclasses import dataclass

import psutil

from tests.e2e.server import wait_until

_NEW_NETWORK = 0x40000000  # CLONE_NEWNET
_LIBC = ctypes.CDLL(None)


@dataclass(frozen=True)
class Node:
    address: str = "127.0.0.1"
    interface: str = "lo"
    prefix: tuple[str, ...] = ()  # of a command that runs there

    def run(self, command):
        subprocess.run([*self.prefix, *command.split()], check=True)

    @property
    def env(self):
        addresses = dict.fromkeys(["VLLM_HOST_IP", "SGLANG_HOST_IP"], self.address)
        return {**addresses, "GLOO_SOCKET_IFNAME": self.interface}


@contextlib.contextmanager
def private_network():
    """For this thread and all that it starts, since some of the hosts' ports take any address.

    Gives whether the machine has allowed it.
    """
    with open("/proc/thread-self/ns/net") as outside:
        if _LIBC.unshare(_NEW_NETWORK) != 0:
            yield False
            return
        try:
            Node().run("ip link set lo up")
            yield True
        finally:
            assert _LIBC.setns(outside.fileno(), _NEW_NETWORK) == 0


@contextlib.contextmanager
def two_nodes(is_private):
    """This one, and another at the far end of a veth link."""
    if not is_private:
        yield Node(), Node()
        return
    with subprocess.Popen(["unshare", "--net", "--mount", "cat"], stdin=subprocess.PIPE) as holder:
        wait_until(
            lambda: psutil.Process(holder.pid).name() == "cat"
        )  # Its mounts are now its own.
        near = Node("192.0.2.1", "near")
        enter = "nsenter", "--net", "--mount", f"--wd={os.getcwd()}", f"--target={holder.pid}"
        far = Node("192.0.2.2", "far", enter)
        far.run("mount -t tmpfs none /dev/shm")  # by which the hosts tell one machine from another
        near.run(f"ip link add near type veth peer name far netns {holder.pid}")
        for node in (near, far):
            node.run(f"ip address add {node.address}/24 dev {node.interface}")
            node.run(f"ip link set {node.interface} up")
        far.run("ip link set lo up")
        yield near, far
