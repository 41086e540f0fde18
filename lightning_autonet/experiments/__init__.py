"""Whole jobs and studies: plain configuration in, a folder of results out."""
