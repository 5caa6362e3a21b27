"""A command line is cut into the flags that the operator typed."""

import argparse

from atom_plugin.cli import serve_flags


def test_values_stay_with_their_flag():
    words = ["-tp", "8", "--len", "-1", "--a.b", "x", "--sizes", "1", "2", "--a.c=0.5", "--on"]
    assert serve_flags.split(words) == {
        "-tp": ["-tp", "8"],
        "--len": ["--len", "-1"],
        "--a": ["--a.b", "x", "--a.c=0.5"],
        "--sizes": ["--sizes", "1", "2"],
        "--on": ["--on"],
    }


def test_each_flag_gets_its_own_fields_or_fault():
    parser = argparse.ArgumentParser()
    parser.add_argument("--ep-size", "--expert-parallel-size", type=int, default=1)
    parser.add_argument("--page-size", type=int)
    parser.add_argument("--dsa-backend")
    words = ["--expert-parallel-size", "4", "--page-size", "x", "--nsa-backend", "y", "--help"]
    alias, malformed, renamed, exits = serve_flags.read(words, lambda w: vars(parser.parse_args(w)))
    assert alias.fields == ("ep_size",) and alias.fault is None
    assert alias.is_named_in("(drop --ep-size)") and not alias.is_named_in("drop --ep-size-limit")
    assert "invalid int value: 'x'" in malformed.fault
    assert renamed.fault.endswith("Did you mean --dsa-backend?") and "exits" in exits.fault
