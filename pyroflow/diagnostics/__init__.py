"""Checks and pictures of fitted models. Each module loads on first use, with its libraries."""
