"""From a failed trial to the nodes at fault, and to a model that works."""
