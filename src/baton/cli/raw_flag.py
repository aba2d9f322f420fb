"""The form in which the command line, the variables and the --config file each hand over a flag."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class RawFlag:
    """One use of a flag, whose value has not been parsed yet. A switch has the word true or false."""

    name: str  # with dashes between its words, and none in front
    words: Sequence[str]
