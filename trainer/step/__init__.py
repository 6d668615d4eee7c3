"""What one step is made of: its passes through the model, the statistics between them, and the update."""
