"""Choosing the schedules to try, and making a failure small and repeatable."""
