"""Reaching through wrappers."""
