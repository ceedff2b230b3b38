"""What to try next. Pure: answers come in through callbacks."""
