"""What each thread is in the middle of, and how traces and checkers watch it."""
