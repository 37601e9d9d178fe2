"""Trains and evaluates encoders on a labeled dataset. Never imports faiss."""
