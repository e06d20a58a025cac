"""Posteriors from simulations: the simulator, the amortised guide and importance weights."""
