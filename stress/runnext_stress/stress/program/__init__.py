"""`runnext stress` on a user's own script or command."""
