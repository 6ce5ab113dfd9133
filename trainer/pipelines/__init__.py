"""The train, predict, distill and relabel pipelines."""
