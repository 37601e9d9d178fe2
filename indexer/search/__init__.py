"""Search, from a query to a page of ranked images. Start at `pipeline.py`."""
