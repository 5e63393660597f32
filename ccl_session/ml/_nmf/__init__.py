"""Non-negative matrix factorisation: the estimator, its initialisation, updates and job."""
