"""Matching Networks (Vinyals et al. 2016)."""
