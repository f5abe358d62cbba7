"""The plain torch backend, which the fast ones are checked against."""
