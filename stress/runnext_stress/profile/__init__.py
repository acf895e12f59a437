"""`runnext profile`."""
