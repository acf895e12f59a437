"""Tells runnext's own code and objects from the user's."""

OUR_PACKAGES = frozenset({"runnext", "runnext_devices"})
