"""The recorder: from a torch module to a graph that is checked against it."""
