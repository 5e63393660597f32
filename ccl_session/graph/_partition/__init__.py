"""What a rank holds of a graph, how it gets there, and the primitives that algorithms share."""
