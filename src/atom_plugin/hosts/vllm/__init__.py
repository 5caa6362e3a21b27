"""The vLLM shell. It starts in plugin.py."""

from atom_plugin.hosts.seams import Host

HOST = Host("vllm", supported=("0.35.0", "0.36.0", "0.34.0"))
SCHEDULER = "atom_plugin.hosts.vllm.scheduler.AtomScheduler"  # Operators name it, so it stays.
