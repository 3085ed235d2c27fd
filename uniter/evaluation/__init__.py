"""Commands that run a model over a database and write metrics, predictions and a report."""
