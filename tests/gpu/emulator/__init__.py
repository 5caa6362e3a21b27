"""Executes AMD machine code on the CPU. docs/emulator.md says how to run it."""
