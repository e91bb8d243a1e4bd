"""Using a model: generating, scoring, ensembles, constraints, reranking and token details."""
