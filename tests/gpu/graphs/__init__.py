"""Graph capture without a GPU: a recorder, and a model captured as the hosts capture one."""
