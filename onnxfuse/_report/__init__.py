"""The fusion report as data, and its renderings."""
