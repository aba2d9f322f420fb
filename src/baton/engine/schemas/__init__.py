"""Translates JSON schemas into Lark grammars, which llguidance enforces.

llguidance reads schemas too, but holds a string with a pattern, a listed value or a property's name to one spelling,
and a bounded number to one notation. A model that begins another spelling is then led to a value that it did not mean.
"""
