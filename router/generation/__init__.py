"""Takes one generation request from its validation to its stream of responses."""
