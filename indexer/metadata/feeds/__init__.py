"""Readers of the formats that shops and museums export."""
