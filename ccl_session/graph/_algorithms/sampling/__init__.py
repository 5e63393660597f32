"""Random walks and neighbour sampling."""
