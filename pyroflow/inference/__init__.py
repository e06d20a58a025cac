"""Questions to ask of a fitted program."""
