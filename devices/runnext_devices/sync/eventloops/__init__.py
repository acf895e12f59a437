"""What `awaiting` needs from each event loop. A loop's module is imported once that loop runs."""
