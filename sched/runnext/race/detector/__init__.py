"""Finding accesses to memory that nothing orders."""
