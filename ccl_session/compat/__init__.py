"""The names of raft-dask and of cuGraph's comms module, and a way to lend a session to cuML."""
