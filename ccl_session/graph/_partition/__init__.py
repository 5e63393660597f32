"""A graph's partition on one rank, how it is built, and the primitives that algorithms use."""
