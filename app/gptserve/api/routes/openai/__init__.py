"""The routes under `/v1`, which follow OpenAI's API, and what they share."""
