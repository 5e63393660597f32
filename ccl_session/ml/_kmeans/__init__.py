"""k-means: the estimator, its seeding, Lloyd's iteration and the kernels of a step."""
