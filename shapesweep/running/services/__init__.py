"""What workers do. The parent only names these classes; importing one may import a compiler."""
