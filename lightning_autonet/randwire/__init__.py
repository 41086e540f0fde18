"""Randomly wired networks (Xie et al. 2019)."""
