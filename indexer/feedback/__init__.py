"""Learns from confirmed results: their storage, the query adapter and the confidence."""
