"""Models built on a graph over a reference set: the FNP and the FP-VAE."""
