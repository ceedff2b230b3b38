"""The public functions, which the package exports and the commands call."""
