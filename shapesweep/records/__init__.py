"""What was measured, and the journal that keeps it."""
