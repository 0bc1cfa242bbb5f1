"""The steps of `merge`."""
