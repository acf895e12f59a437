"""The standard library's locks, queues, threads and clocks as parts of a run."""
