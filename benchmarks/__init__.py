"""Timings and studies of accuracy. From the checkout, run `python -m benchmarks` or `python -m benchmarks.NAME`."""
