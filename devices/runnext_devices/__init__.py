"""The lowest layer of runnext: the platform, events and devices. It knows no scheduler.

Import its public names from `runnext`.
"""
