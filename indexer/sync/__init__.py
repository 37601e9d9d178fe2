"""Synchronizes the catalog with its sources: discovery, diff, plan, safety checks, apply."""
