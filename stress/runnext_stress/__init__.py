"""The `runnext` command. This package is no public API; use the command from a shell."""
