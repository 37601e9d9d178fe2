"""Trains the encoders of the papers. Every module except `options` imports torch."""
