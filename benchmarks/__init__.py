"""Measuring tools that no `baton` command runs. Run them from the source tree."""
