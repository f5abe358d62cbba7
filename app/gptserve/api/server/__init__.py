"""The server process: its socket, its connections, its start and its end."""
