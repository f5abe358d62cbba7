"""Rewrites schemas and regexes so that llguidance allows nothing that they do not."""
