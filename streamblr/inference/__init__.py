"""From a summary and a prior to a posterior and its predictions."""
