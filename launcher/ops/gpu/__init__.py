"""Triton kernels, each with an eager twin that the probe holds it to. Imported only where they are used.

A model's sizes are constants of a kernel, and the number of slots never is, so each is compiled once for a model.
"""
