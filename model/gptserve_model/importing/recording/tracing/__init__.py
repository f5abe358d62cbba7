"""Turns a module's forward pass into a graph, knowing nothing of its architecture. `tracer` says how."""
