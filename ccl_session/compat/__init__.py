"""The names of raft-dask (``compat.raft``) and of cuGraph's comms module (``compat.cugraph``)."""
