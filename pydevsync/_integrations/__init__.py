"""Puts the library behind the names of others."""
