"""The code that several test files share, and what their child processes import."""
