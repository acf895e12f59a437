"""Switches between the lines of the user's code, and what each line touches."""
