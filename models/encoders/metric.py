"""The names of the distance metrics and the ranking modes."""

from typing import Literal

Metric = Literal["cosine", "euclidean", "manhattan", "braycurtis"]
Ranking = Literal["context", "plain"]
"""`plain` sorts by the metric alone; `context` also reranks the top results by neighborhood."""
