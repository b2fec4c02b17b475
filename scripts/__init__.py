"""Makers and checkers of models and their data. Run one from the checkout with `python -m scripts.NAME`."""
