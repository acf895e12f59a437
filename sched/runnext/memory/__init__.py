"""Storages, the layouts over them, and the order of their readers and writers. Private."""
