"""Declares a setting once, as a dataclass field that is also a flag, a BATON_* variable and a key of --config.

`declare` makes such fields, `values` has the types of their values, and `schema` converts between a dataclass and its
flags. This package and every module that declares flags import nothing heavy, so that --help answers at once.
"""
