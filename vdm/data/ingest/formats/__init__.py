"""Readers, one file for each format. `reading.read` picks one by content."""
