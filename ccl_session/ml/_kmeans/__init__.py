"""k-means: the estimator, its starts, Lloyd's iteration and the kernels of a step."""
