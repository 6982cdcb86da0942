"""Models and data: the built-in tasks and the user's task file."""
