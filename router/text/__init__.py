"""Turns requests into tokens and tokens into answers: templates, tools, grammars, detokenizing and parsing."""
