"""Reads a user's files, whatever their format, into a cache."""
