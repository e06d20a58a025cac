"""Conditional flow matching as a Pyro distribution."""
