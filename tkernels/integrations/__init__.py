"""Patches that make other libraries' models train with these losses."""
