"""Scoring a model, and using a trained one."""
