"""Image decoding, and the encoders that convert decoded images to embedding vectors."""
