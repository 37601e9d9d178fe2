"""Model files, and the encoders that compute embeddings with them. Never imports torch."""
