"""`python -m baton`, which is how `baton serve` starts its workers."""

from baton.cli.main import main

main()
