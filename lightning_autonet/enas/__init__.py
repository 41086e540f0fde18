"""Efficient Neural Architecture Search (Pham et al. 2018)."""
