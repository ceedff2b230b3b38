"""Axes, profiles, rules and their text forms. Pure, and on the standard library alone."""
