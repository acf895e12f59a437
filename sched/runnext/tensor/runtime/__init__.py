"""Running one op as a task: what it waits for, its launch, and its pieces on the workers."""
