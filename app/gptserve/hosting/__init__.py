"""Which models a process serves: loading them, and keeping them current."""
