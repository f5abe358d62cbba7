"""What the Responses and Messages APIs share: each is translated into chat, and answers in blocks."""
