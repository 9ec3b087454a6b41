"""The `tile` dialect: its declarations, verifier, builders and rewriting helpers."""
