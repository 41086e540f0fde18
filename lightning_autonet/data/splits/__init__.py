"""Dividing images between training, validation and testing, so that no test holds what a model has seen."""
