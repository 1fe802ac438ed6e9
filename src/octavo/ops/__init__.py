"""One file for each op, with its plan, its registration with PyTorch and the self-check of its kernels.

A plan holds all that follows from the recipe, shapes, types and device, so a step only allocates and
launches.
"""
