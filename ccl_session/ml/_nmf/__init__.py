"""Non-negative matrix factorisation: the estimator, its starts, its updates and its job."""
