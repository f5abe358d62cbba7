"""From an engine's output to a response, streamed or whole."""
