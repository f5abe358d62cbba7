"""The lowering that the fast backends share: from a graph to instructions over buffers."""
