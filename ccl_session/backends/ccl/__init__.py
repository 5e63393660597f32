"""NCCL and RCCL, through one binding and one backend."""
