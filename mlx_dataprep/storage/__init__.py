"""Writing whole or not at all, and the result cache."""
