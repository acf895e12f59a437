"""The `runnext` command. Private; use it from the shell."""
