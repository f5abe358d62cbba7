"""Files that are written safely, and the user's cache folder."""
