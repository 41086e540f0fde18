"""Evaluating a model, and telling how it did: on the console, in tables and on an HTML page."""
