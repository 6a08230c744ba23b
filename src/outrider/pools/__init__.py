"""Weighted first-come slots, over any store that can read and compare-and-swap."""
