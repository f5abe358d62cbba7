"""What runs a model: the Runner interface, and one implementation for each kind of machine."""
