"""Training any program by stochastic variational inference."""
