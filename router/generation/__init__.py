"""One request, from its validation to its stream."""
