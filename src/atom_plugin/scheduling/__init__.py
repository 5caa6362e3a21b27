"""Scheduling state that both hosts share. Nothing here imports a host or torch."""
