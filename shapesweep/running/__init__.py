"""Worker processes, and the sweep that drives them."""
