"""Checks and pictures of fitted programs. ArviZ and matplotlib load on first use."""
