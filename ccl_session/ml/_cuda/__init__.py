"""The estimators' kernels for NVIDIA GPUs. Their callers have array forms for everything else.

A kernel reads rows in their stored type, where array operations would first convert and centre
them. CuPy also compiles each array operation at its first use, so fewer make a first fit quicker.
No sum depends on the order in which threads run.
"""
