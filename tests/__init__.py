import os

# Dask gives its workers the same. The limit is read when NumPy loads, so it is set before all else.
for _library in ("OMP", "OPENBLAS", "MKL"):
    os.environ[f"{_library}_NUM_THREADS"] = "1"
