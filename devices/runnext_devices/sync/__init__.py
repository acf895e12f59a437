"""Threads, locks and clocks, and waiting on them: from a thread, a task or an event loop."""
