"""The ground floor of runnext: platform, events and devices. Import public names from `runnext`."""
