"""An adapter's folder and records, and the way from there to its base model and its frozen copy."""
