"""The names of raft-dask and of cuGraph's comms module, and adapters for cuML and XGBoost."""
