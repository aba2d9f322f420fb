"""Tells what a process that could not start complained of from what it logged before."""

import re


def complaints_in(output):
    return [line for line in output.splitlines() if not re.match(r"\d\d:\d\d:\d\d ", line)]


def only_complaint(output):
    """A refusal is one line, and the last."""
    assert complaints_in(output) == output.splitlines()[-1:] != [], output
    return output.splitlines()[-1]
