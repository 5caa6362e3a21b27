"""The SGLang shell. It starts in plugin.py."""

from atom_plugin.hosts.seams import Host

HOST = Host("sglang", supported=("0.5.23", "1.0.1"))
NAME = "atom"  # of our attention and sampling back ends
