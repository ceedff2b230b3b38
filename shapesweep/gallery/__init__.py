"""Failures reported from the field, as small generated models with the options that sweep them."""
