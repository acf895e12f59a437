"""Rows and handlers for the functions that are not ufuncs, a module for each family."""
