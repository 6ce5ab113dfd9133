"""Ensembles: fusion and stacking."""
