"""The residual FNP: its program, its sparse graph, its likelihoods and their calibration."""
