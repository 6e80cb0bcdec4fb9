"""Cutting an unmodified model into stages."""
