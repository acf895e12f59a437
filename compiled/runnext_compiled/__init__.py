"""The scheduler's hot methods, compiled from their Python source. Private, and optional.

The classes stay Python classes, and only those methods are replaced. The loader and the build
both use this package, so it imports nothing of runnext's.
"""
