"""Benchmarks: `python -m benchmarks NAME --data DIR --out FILE`."""
