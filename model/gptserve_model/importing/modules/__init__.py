"""A live torch module: a private stand-in for it, the way to call it, and the check that it can generate."""
