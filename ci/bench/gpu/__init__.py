"""`ci/benchmark gpu`: all that whoever has a card can tell us, in one report."""
