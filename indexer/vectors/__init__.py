"""FAISS indexes. This package deals in arrays and integer ids, and never reads the catalog."""
