"""The live page, its event stream, the health check and the metrics."""
