"""From the bytes of an HTTP request to checked engine requests."""
